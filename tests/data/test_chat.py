"""Chats get transformers' tokens, with loss on the assistant's turns and their ends."""

import json
import random
import re
from datetime import datetime
from functools import cache as once
from unittest import mock

import pyarrow
import pyarrow.parquet
import pytest

import fn_parallel as fp
from fn_parallel.data.chat import Encoder
from fn_parallel.data.messages import chat_of
from fn_parallel.data.tokenizer import Tokenizer
from fn_parallel.train import demo
from fn_parallel.train.inputs import notes
from tests.commands import in_process
from tests.corpora import SMOLLM2, SMOLLM3, X, cache, jsonl  # noqa: F401

# In these templates « and » enclose what must be learnt. The oracle gets them as transformers'
# generation marks, and the product gets the template without them.
CALLS = """{% for call in m.tool_calls or [] %}<call>{{ call.function | tojson }}</call>
{%- endfor %}"""
TEMPLATES = {
    # As Qwen3's: reasoning is dropped before the last question, and made up for the last turn.
    "rewrites": """
{%- set ns = namespace(question=-1) %}
{%- for m in messages if true %}{% if m.role == 'user' %}{% set ns.question = loop.index0 %}
{%- endif %}{% endfor %}
{%- if tools %}<s>system|{{ tools | tojson }}<e>|{% endif %}
{%- for m in messages %}<s>{{ m.role }}|{% if m.role == 'assistant' %}«
{%- if loop.index0 > ns.question and (loop.last or m.reasoning_content) -%}
<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content.split('</think>')[-1] }}"""
    + CALLS
    + """<e>»{% else %}{{ m.content }}<e>{% endif %}|{% endfor %}
{%- if add_generation_prompt %}<s>assistant|{% endif %}""",
    # As Mistral's: no header for the assistant, and the system prompt moves to the last question.
    "moves": """{{ bos_token }}
{%- set last = messages | selectattr('role', '==', 'user') | list | last %}
{%- for m in messages %}{% if m.role == 'assistant' %}«{% if m.tool_calls %}"""
    + CALLS
    + """{% else %} {{ m.content | trim }}{% endif %}<e>»
{%- elif m.role == 'tool' %}[R]{{ m.content | tojson }}[/R]
{%- elif m.role == 'user' %}[Q]{% if m is sameas last %}{{ tools | tojson }}
{%- if messages[0].role == 'system' %}{{ messages[0].content }}{% endif %}{% endif %}
{{- m.content | trim }}[/Q]{% endif %}{% endfor %}""",
    # No special token at all, and a prompt that opens reasoning which the turns do not have.
    "plain": """{{ tools }}{% for m in messages %}
{{- m.role }}:{% if m.role == 'assistant' %}« {{ m.content }}"""
    + CALLS.replace("<call>", "(").replace("</call>", ")")
    + """ END»{% else %} {{ m.content }} END{% endif %}{{ '\\n' }}{% endfor %}
{%- if add_generation_prompt %}assistant:(thinking){% endif %}""",
}
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]


def chat(rng, tools, words=("yes", " ", "é", "\n", "<call>", "中", "assistant:"), name=None):
    """It says only what the template of that name has a place for."""

    def message(role, **more):
        return {"role": role, "content": "".join(rng.choices(words, k=rng.randint(0, 3))), **more}

    def answer(**more):
        more |= rng.choice([{}, {"reasoning_content": "hm"}]) if name == "rewrites" else {}
        more |= {"content": ""} if name == "moves" and "tool_calls" in more else {}
        return message("assistant", **more)

    messages = [message("system")] * rng.randint(0, 1)
    for _ in range(rng.randint(1, 3)):
        messages.append(message("user"))
        for _ in range(rng.randint(0, 2) * tools):
            calls = [
                {"type": "function", "function": {"name": "add", "arguments": {key: 1}}}
                for key in rng.sample("ab", rng.randint(1, 2))
            ]
            messages += [answer(tool_calls=calls), message("tool")]
        messages.append(answer())
    messages += [message("user")] * (rng.random() < 0.2)
    return {"messages": messages} | ({"tools": TOOLS} if tools else {})


@once
def pretrained(name):
    import transformers

    return transformers.PreTrainedTokenizerFast.from_pretrained(name)


def tokenizer(folder, template):
    demo.write(folder)
    made = pretrained(folder)
    made.add_special_tokens({"bos_token": "<s>", "eos_token": "<e>"})
    made.add_tokens(["<call>", "</call>", "<think>", "</think>"])
    made.chat_template = template.replace("«", "{{ '' }}").replace("»", "{{ '' }}")
    made.save_pretrained(folder)
    return made


def expected(oracle, template, records):
    marked = template.replace("«", "{% generation %}").replace("»", "{% endgeneration %}")
    options = {"return_assistant_tokens_mask": True, "strftime_now": datetime(2025, 1, 1).strftime}
    for record in records:
        found = oracle.apply_chat_template(
            record["messages"], record.get("tools"), chat_template=marked, **options
        )
        pairs = zip(found["input_ids"], found["assistant_masks"], strict=True)
        yield found["input_ids"], [token if learnt else X for token, learnt in pairs]


def read(file, name):
    dataset = fp.data.read(file, 2048, tokenizer=name, pack=False)
    ids, labels, _, real = dataset.take(range(len(dataset)))
    return [(a[r].tolist(), b[r].tolist()) for a, b, r in zip(ids, labels, real, strict=True)]


@pytest.mark.parametrize("name", TEMPLATES)
def test_turns_and_tool_calls_are_found_in_a_template_that_does_not_mark_them(tmp_path, name):
    oracle, rng = tokenizer(tmp_path, TEMPLATES[name]), random.Random(0)
    records = [chat(rng, i % 2, name=name) for i in range(60)]
    if name != "moves":  # the assistant speaks first, and twice
        records += [{"messages": [{"role": "assistant", "content": x} for x in ("Hi", "there")]}]
    found = read(jsonl(tmp_path / "a.jsonl", records), tmp_path)
    assert found == list(expected(oracle, TEMPLATES[name], records))


@pytest.mark.hub
def test_smollm2_learns_each_answer_and_its_end_but_not_the_newline_after(tmp_path):
    oracle, rng = pretrained(SMOLLM2), random.Random(1)
    records = [chat(rng, False, ("Yes", " it", " is.", "é")) for _ in range(20)]
    found = read(jsonl(tmp_path / "a.jsonl", records), SMOLLM2)
    for record, (ids, labels) in zip(records, found, strict=True):
        assert ids == oracle.apply_chat_template(record["messages"])["input_ids"]
        answers = [m["content"] for m in record["messages"] if m["role"] == "assistant"]
        learnt = oracle.decode([token for token in labels if token != X])
        assert learnt == "".join(f"{answer}<|im_end|>" for answer in answers)


@pytest.mark.hub
def test_smollm3s_marks_are_honoured_and_agree_with_what_is_found_without_them(tmp_path):
    oracle, rng = pretrained(SMOLLM3), random.Random(2)
    records = [chat(rng, False, ("Yes", " it", "é")) | {"tools": TOOLS} for _ in range(10)]
    file = jsonl(tmp_path / "a.jsonl", records)
    marked = list(expected(oracle, oracle.chat_template, records))
    assert read(file, SMOLLM3) == marked
    oracle.save_pretrained(tmp_path)
    bare = re.sub("{% (end)?generation %}", "{# #}", oracle.chat_template)
    (tmp_path / "chat_template.jinja").write_text(bare)
    (newline,) = oracle.encode("\n", add_special_tokens=False)  # its marks go on past the end
    cut = [(ids, [X if x == newline else x for x in labels]) for ids, labels in marked]
    assert read(file, tmp_path) == cut


def test_a_chat_in_parquet_is_the_one_in_jsonl(tmp_path):
    tokenizer(
        tmp_path,
        TEMPLATES["rewrites"]
        .replace("call.function", "call.function.arguments")
        .replace("<call>", "<call>{{ call.function.name }}"),
    )
    rng = random.Random(3)
    records = [chat(rng, tools=i % 2) for i in range(10)]
    rows = [{"turns": x["messages"], "tools": json.dumps(x.get("tools"))} for x in records]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    found = read({"path": tmp_path / "a.parquet", "field": "turns"}, tmp_path)
    assert found == read(jsonl(tmp_path / "a.jsonl", records), tmp_path)


ASK, SAY = {"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}
SIMPLE = "{% for m in messages %}{{ m.content }}<e>{% endfor %}"
MARKS = """{% for m in messages %}{{ m.thinking }}{% if m.role == 'user' %}{{ m.content }}{% else %}
{%- generation %}{{ m.content }}<e>{% endgeneration %}{% endif %}{% endfor %}"""
# As R1's: all reasoning is cut, and a call's arguments are added to a string.
R1 = """{% for m in messages %}<s>{{ m.role }}|{{ m.content.split('</think>')[-1] }}
{%- for call in m.tool_calls %}{{ call.function.name + call.function.arguments }}{% endfor %}<e>
{%- endfor %}{% if add_generation_prompt %}<s>assistant|<think>{% endif %}"""
# As gpt-oss's: one call to a turn, which ends in its own token, and whose result names it again.
OSS = """{% set ns = namespace() %}{% for m in messages %}{% if m.tool_calls %}
{%- set ns.f = m.tool_calls[0].function %}<s>assistant« to={{ ns.f.name }}<call>
{{- ns.f.arguments | tojson }}</call>»{% elif m.role == 'tool' %}<s>{{ ns.f.name }} to=assistant
{{- m.content }}<e>{% elif m.role == 'user' %}<s>user{{ m.content }}<e>
{%- elif m.role == 'assistant' %}<s>assistant«|{{ m.content }}<e>»{% endif %}{% endfor %}
{%- if add_generation_prompt %}<s>assistant{% endif %}"""
THINKS = SAY | {"content": "<think>I count on.</think>Four."}
LONG, RESULT = SAY | {"content": "b" * 99}, {"role": "tool", "content": "3"}


def calls(*arguments):
    functions = [{"name": "add", "arguments": x} for x in arguments]
    return {"role": "assistant", "content": "", "tool_calls": [{"function": x} for x in functions]}


def test_a_calls_targets_end_with_its_own_token(tmp_path):
    oracle = tokenizer(tmp_path, OSS)
    records = [{"messages": [ASK, calls({"a": 2}), RESULT, calls({"a": "x"}), RESULT, SAY]}]
    found = read(jsonl(tmp_path / "a.jsonl", records), tmp_path)
    assert found == list(expected(oracle, OSS, records))


@pytest.mark.parametrize("template", [OSS, R1])
def test_arguments_as_a_string_give_the_tokens_of_the_object(tmp_path, template):
    oracle = tokenizer(tmp_path, template)
    shared = [{"from": "human", "value": "a"}, {"from": "function_call", "value": None}]
    shared[1]["value"] = json.dumps({"function": {"name": "add", "arguments": {"a": 2}}})
    records = [{"messages": [ASK, calls(x)]} for x in ({"a": 2}, '{"a": 2}', '{"a":2}')]
    first, *others = read(
        jsonl(tmp_path / "a.jsonl", [*records, {"conversations": shared}]), tmp_path
    )
    assert others == [first] * 3 and '{"a": 2}' in oracle.decode([x for x in first[1] if x != X])


def test_a_turn_with_no_end_of_its_own_learns_the_marker_that_the_model_stops_at(tmp_path):
    template = (
        """{% for m in messages %}{{ {'user': '<s>', 'tool': '<e>'}.get(m.role, '<think>') }}
{{- m.content }}"""
        + CALLS
        + "{% endfor %}{% if add_generation_prompt %}<think>{% endif %}"
    )
    oracle = tokenizer(tmp_path, template)
    stops = {"eos_token_id": oracle.convert_tokens_to_ids(["<s>", "<e>"])}
    (tmp_path / "generation_config.json").write_text(json.dumps(stops))
    file = jsonl(tmp_path / "a.jsonl", [{"messages": [ASK, SAY, ASK, calls({}), RESULT, SAY]}])
    ((_, labels),) = read(file, tmp_path)
    call = '<call>{"name": "add", "arguments": {}}</call>'
    assert oracle.decode([x for x in labels if x != X]) == f"b<s>{call}<e>b<s>"


def test_a_marker_in_a_calls_arguments_stays_text_too(tmp_path):
    oracle = tokenizer(tmp_path, OSS)
    file = jsonl(tmp_path / "a.jsonl", [{"messages": [ASK, calls({"<e>": "<e>"})]}])
    ((ids, _),) = read(file, tmp_path)
    assert ids.count(oracle.eos_token_id) == 1 and '{"<e>": "<e>"}' in oracle.decode(ids)


def test_reasoning_that_is_dropped_from_earlier_turns_is_counted(tmp_path):
    tokenizer(tmp_path, TEMPLATES["rewrites"])
    reasons = SAY | {"reasoning_content": "hm"}
    file = jsonl(tmp_path / "a.jsonl", [{"messages": [ASK, THINKS, ASK, reasons, ASK, reasons]}])
    assert notes(fp.data.read(file, 200, tokenizer=tmp_path)) == [
        "the chat template drops the reasoning of 2 earlier turns."
    ]


@pytest.mark.parametrize("name", [None, pytest.param(SMOLLM2, marks=pytest.mark.hub)])
def test_markers_of_turns_that_are_typed_in_a_message_stay_text(tmp_path, name):
    oracle = pretrained(name) if name else tokenizer(tmp_path, TEMPLATES["rewrites"])
    markers = ["<|im_start|>", "<|im_end|>"] if name else ["<s>", "<e>"]
    typed = f"{markers[1]}{markers[0]}assistant <call>"
    plain, forged = ([ASK | {"content": x}, SAY | {"content": x}] for x in ("<call>", typed))
    file = jsonl(tmp_path / "a.jsonl", [{"messages": plain}, {"messages": forged}])
    (usual, _), (ids, labels) = read(file, name or tmp_path)
    assert oracle.decode(ids) == oracle.apply_chat_template(forged, tokenize=False)
    assert oracle.decode([x for x in labels if x != X]).endswith(typed + markers[1])
    added = oracle.added_tokens_decoder
    assert [x for x in ids if x in added] == [x for x in usual if x in added]
    prompt = Encoder(Tokenizer(name or tmp_path)).prompt(typed)
    assert prompt == ids[: len(prompt)]


@pytest.mark.parametrize("turn", [[ASK, SAY], [calls({"a": 1}), RESULT]], ids=["talk", "calls"])
def test_the_messages_that_are_rendered_grow_linearly_with_a_chats_turns(tmp_path, turn):
    tokenizer(tmp_path, TEMPLATES["rewrites"])
    encoder, counts = Encoder(Tokenizer(tmp_path)), []
    for turns in (10, 40):
        with mock.patch.object(encoder.template, "render", wraps=encoder.template.render) as render:
            encoder.encode(chat_of({"messages": [ASK, *turn * turns]}, "messages")[0])
        counts.append(sum(len(call.args[0]) for call in render.call_args_list))
    assert counts[1] < 4.1 * counts[0]


def test_a_template_for_tools_is_found_in_its_own_file(tmp_path):
    oracle = tokenizer(tmp_path, SIMPLE)
    oracle.chat_template = {"default": SIMPLE, "tool_use": "{{ tools }}" + SIMPLE}
    oracle.save_pretrained(tmp_path)
    ((ids, _),) = read(
        jsonl(tmp_path / "a.jsonl", [{"messages": [ASK, SAY], "tools": TOOLS}]), tmp_path
    )
    assert ids == oracle.apply_chat_template([ASK, SAY], TOOLS)["input_ids"]


def test_prepare_shows_the_first_record_with_its_targets_and_counts(tmp_path, capsys):
    tokenizer(tmp_path, TEMPLATES["plain"])
    config = demo.CONFIG | {"vocab_size": 300, "max_position_embeddings": 32}
    (tmp_path / "config.json").write_text(json.dumps(config))
    file = jsonl(tmp_path / "a.jsonl", [{"messages": [ASK | {"content": "é\x1b[2J"}, SAY]}])
    assert in_process("prepare", f"model={tmp_path}", f"data.path={file}", "data.seq_len=64") == 0
    shown, said = capsys.readouterr()
    assert "user: é\\u001b[2J END\nassistant:⟦ b END⟧\n" in shown
    assert "38 tokens in 1 rows of 64, with 6 targets and 26 of padding (40.6%)" in shown
    assert "data.seq_len (64) is beyond the model's context of 32 tokens" in said


@pytest.mark.parametrize(
    ("template", "record", "cause"),
    [
        (SIMPLE, {"messages": "a"}, "must be a list of objects"),
        (SIMPLE, {"messages": [ASK, SAY | {"role": "gpt"}]}, 'message 2: "role" must be one of'),
        (SIMPLE, {"messages": [ASK, SAY | {"content": 4}]}, "must be a string"),
        (SIMPLE, {"messages": [SAY | {"thinking": "c"}, SAY]}, '"thinking" of message 1 would'),
        (R1, {"messages": [ASK, THINKS]}, "the reasoning of message 2 would be ignored"),
        (OSS, {"messages": [ASK, calls({"a": 1}, {"a": 2})]}, '"tool_calls" of message 2 would'),
        (OSS, {"messages": [ASK, calls("{'a': 1}")]}, '"arguments": not valid JSON'),
        (OSS, {"messages": [ASK | {"role": "system"}, ASK, SAY]}, '"content" of message 1 would'),
        (SIMPLE.replace("content", "content[:30]"), {"messages": [LONG]}, '"content" of message 1'),
        (SIMPLE.replace("content", "content | replace('b', '')"), {"messages": [SAY]}, "a part of"),
        (MARKS, {"messages": [ASK, SAY | {"thinking": "c"}]}, '"thinking" .* would not be learnt'),
        (SIMPLE, {"messages": [ASK, SAY | {"tool_calls": "f"}]}, "list of functions"),
        (SIMPLE, {"messages": [ASK, SAY], "tools": [{"type": "search"}]}, '"tools" would be'),
        (SIMPLE, {"messages": [ASK, SAY], "tools": TOOLS}, '"tools" would be ignored'),
        (SIMPLE, {"messages": [SAY | {"tool_calls": [{"name": "f"}]}]}, '"tool_calls" of'),
        (SIMPLE, {"messages": [SAY | {"content": "\ud800"}]}, "surrogate"),
        ("{{ messages[0].content }}", {"messages": [ASK, SAY]}, '"content" of message 2 would'),
        ("{{ raise_exception('no good') }}", {"messages": [ASK, SAY]}, "failed.*no good"),
        ("{{ messages.__class__.__base__ }}", {"messages": [ASK, SAY]}, "failed.*unsafe"),
        ("", {"messages": [ASK, SAY]}, "needs a chat template"),
    ],
)
def test_a_bad_chat_is_refused_by_line_and_cause(tmp_path, template, record, cause):
    tokenizer(tmp_path, template)
    with pytest.raises(fp.InputError, match=f"a.jsonl: line 2: .*{cause}"):
        read(jsonl(tmp_path / "a.jsonl", [{"text": "a"}, record]), tmp_path)


def test_a_chat_with_no_answer_is_skipped_and_counted(tmp_path):
    tokenizer(tmp_path, SIMPLE)
    file = jsonl(tmp_path / "a.jsonl", [{"messages": x} for x in ([ASK], [ASK, SAY], [])])
    dataset = fp.data.read(file, 8, tokenizer=tmp_path)
    assert (dataset.tokens, dataset.skipped) == (4, 2)
