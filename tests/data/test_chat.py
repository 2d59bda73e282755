"""Chats get transformers' tokens, with loss on the assistant's turns and their ends."""

import json
import random
import re
from datetime import datetime
from functools import cache as once

import pyarrow
import pyarrow.parquet
import pytest

import fn_parallel as fp
from fn_parallel.train import demo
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


def chat(rng, tools, words=("yes", " ", "é", "\n", "<e>", "<s>assistant|", "中", "assistant:")):
    def message(role, **more):
        return {"role": role, "content": "".join(rng.choices(words, k=rng.randint(0, 3))), **more}

    def answer(**more):
        return message("assistant", **more, **rng.choice([{}, {"reasoning_content": "hm<e>"}]))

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
    records = [chat(rng, tools=i % 2) for i in range(60)]
    if name != "moves":  # the assistant speaks first, and twice
        records += [{"messages": [{"role": "assistant", "content": x} for x in ("Hi", "there")]}]
    found = read(jsonl(tmp_path / "a.jsonl", records), tmp_path)
    assert found == list(expected(oracle, TEMPLATES[name], records))


@pytest.mark.hub
def test_smollm2_learns_each_answer_and_its_end_but_not_the_newline_after(tmp_path):
    oracle, rng = pretrained(SMOLLM2), random.Random(1)
    records = [chat(rng, False, ("Yes", " it", " is.", "é", "<|im_end|>")) for _ in range(20)]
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


@pytest.mark.parametrize(
    ("template", "record", "cause"),
    [
        (SIMPLE, {"messages": "a"}, "must be a list of objects"),
        (SIMPLE, {"messages": [ASK, SAY | {"role": "gpt"}]}, 'message 2: "role" must be one of'),
        (SIMPLE, {"messages": [ASK, SAY | {"content": [{"text": "b"}]}]}, "must be a string"),
        (SIMPLE, {"messages": [ASK, SAY | {"weight": 0}]}, '"weight" would be ignored'),
        (SIMPLE, {"messages": [ASK, SAY | {"tool_calls": "f"}]}, "list of functions"),
        (SIMPLE, {"messages": [ASK, SAY], "tools": TOOLS}, 'would ignore "tools"'),
        (SIMPLE, {"messages": [SAY | {"tool_calls": [{"name": "f"}]}]}, 'ignore "tool_calls"'),
        (SIMPLE, {"messages": [SAY | {"content": "\ud800"}]}, "surrogate"),
        ("{{ messages[0].content }}", {"messages": [ASK, SAY]}, "cannot find message 2"),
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
