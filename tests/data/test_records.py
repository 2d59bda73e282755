"""Each key of a record is honoured, refused by name, or mere metadata."""

import json
import random

import numpy as np
import pytest
import tokenizers

import fn_parallel as fp
from fn_parallel.data.tokenizer import Tokenizer
from tests.corpora import X, cache, jsonl  # noqa: F401
from tests.data import test_formats
from tests.data.test_chat import ASK, SAY, TEMPLATES, read, tokenizer

ASKS = {"role": "user", "content": "add\n\n1 2"}
SYSTEM = {"role": "system", "content": "be kind"}
IDS = {"input_ids": [5, 6, 7, 8]}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    tokenizer(folder := tmp_path_factory.mktemp("tokenizer"), TEMPLATES["rewrites"])
    return folder


@pytest.fixture
def one(tmp_path, folder):
    return lambda record: read(jsonl(tmp_path / "a.jsonl", [record]), folder)[0]


@pytest.mark.parametrize(
    ("record", "same"),
    [
        (IDS | {"completion_mask": [0, 0, 1, 1]}, IDS | {"labels": [X, X, 7, 8]}),
        (
            IDS | {"assistant_masks": [0, 1, 1, 0], "loss_mask": [True, False, True, True]},
            IDS | {"labels": [X, X, 7, X]},
        ),
        (IDS | {"text": "x", "token_type_ids": [0] * 4, "position_ids": [0, 1, 2, 3]}, IDS),
        ({"instruction": "add", "input": "1 2", "output": "b"}, {"messages": [ASKS, SAY]}),
        (
            {"instruction": "a", "input": "", "output": "b", "system": "be kind", "history": []},
            {"messages": [SYSTEM, ASK, SAY]},
        ),
        (
            {"conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]},
            {"messages": [ASK, SAY]},
        ),
        (
            {"messages": [ASK, SAY | {"content": [{"type": "text", "text": x} for x in "bc"]}]},
            {"messages": [ASK, SAY | {"content": "bc"}]},
        ),
        (
            {"prompt": [ASK, SAY, ASK], "completion": [SAY]},
            {"messages": [ASK, SAY | {"weight": 0}, ASK, SAY | {"weight": 1}]},
        ),
        (
            {"messages": [ASK | {"lang": "en"}, SAY], "prompt": "a", "id": 1, "scores": [1, 2]},
            {"messages": [ASK, SAY]},
        ),
        ({"prompt": "a", "completion": "b", "text": "ab"}, {"prompt": "a", "completion": "b"}),
        (
            {"messages": [ASK, SAY | {"trainable": False}, ASK, SAY | {"finish_reason": "stop"}]},
            {"prompt": [ASK, SAY, ASK], "completion": [SAY]},
        ),
        ({"messages": [ASK, SAY], "text": "Q: a A: b"}, {"messages": [ASK, SAY]}),
        ({"text": "a b", "label": 0, "labels": ["x"], "output": "b", "url": {}}, {"text": "a b"}),
    ],
)
def test_two_ways_to_write_a_record_give_one_row(one, record, same):
    assert one(record) == one(same)


def test_only_a_completion_and_its_end_are_learnt(one, folder):
    def learnt(record):
        targets = [x for x in one(record)[1] if x != X]
        return Tokenizer(folder).backend.decode(targets, skip_special_tokens=False)

    assert learnt({"prompt": "2 + 2 =", "completion": " é4"}) == " é4<e>"
    assert one({"prompt": "2 +", "completion": " 2<e>"})[0] == one({"text": "2 + 2"})[0]
    last = SAY | {"content": "c"}
    assert learnt({"prompt": [ASK, SAY, ASK], "completion": [last]}) == "<think></think>c<e>"


@pytest.mark.parametrize(
    ("record", "name"),
    [
        (IDS | {"completion_mask": [0, 1]}, "completion_mask"),
        (IDS | {"loss_mask": [0, 2, 1, 1]}, "loss_mask"),
        (IDS | {"response_mask": [0, 0, 1, 1]}, "response_mask"),
        (IDS | {"loss_weights": [0.5] * 4}, "loss_weights"),
        (IDS | {"seq_lengths": [2, 2]}, "seq_lengths"),
        (IDS | {"position_ids": [0, 1, 0, 1]}, "position_ids"),
        (IDS | {"attention_mask": [1, 1, 2, 2]}, "attention_mask"),
        ({"text": "a", "completion_mask": [1]}, "completion_mask"),
        ({"text": "a", "prompt": "b", "completion": "c"}, "text"),
        ({"text": "a", "completion": "c"}, "completion"),
        ({"instruction": "a", "prompt": "b", "completion": "c"}, "instruction"),
        ({"prompt": "c", "messages": [SAY]}, "prompt"),
        ({"messages": [ASK], "response": "a"}, "response"),
        ({"messages": [ASK, SAY], "train": "False"}, "train"),
        (IDS | {"prompt_length": 2}, "prompt_length"),
        ({"messages": [ASK, SAY | {"thinking_blocks": [{"a": "c"}]}]}, "thinking_blocks"),
        ({"messages": [ASK, SAY | {"content": "", "action": "f()"}]}, "action"),
        ({"messages": [ASK | {"documents": ["c"]}, SAY]}, "documents"),
        ({"messages": [ASK, SAY | {"content": "b<think>c</think>d"}, ASK, SAY]}, "content"),
        ({"text": "a", "system": "b"}, "system"),
        ({"prompt": "a", "completion": "b", "label": False}, "label"),
        ({"prompt": "a", "completion": "b", "tools": [{"name": "f"}]}, "tools"),
        ({"instruction": "a", "output": "b", "history": [["c", "d"]]}, "history"),
        ({"instruction": "a", "output": "b", "context": "c"}, "context"),
        ({"instruction": "a", "output": 4}, "output"),
        ({"messages": [ASK, SAY], "text": "c"}, "text"),
        ({"messages": [SYSTEM, ASK, SAY], "system": "other"}, "system"),
        ({"messages": [ASK, SAY], "images": ["a.png"]}, "images"),
        ({"messages": [ASK, SAY], "chat_template_kwargs": {"brief": 1}}, "brief"),
        ({"messages": [ASK, SAY], "sample_weight": 2}, "sample_weight"),
        ({"messages": [ASK, SAY | {"weight": 0.5}]}, "weight"),
        ({"messages": [ASK | {"train": True}, SAY]}, "train"),
        ({"messages": [ASK, SAY | {"function_call": {"name": "f"}}]}, "function_call"),
        ({"messages": [ASK | {"content": [{"type": "image_url"}]}, SAY]}, "image_url"),
        ({"conversations": [{"from": "robot", "value": "a"}]}, "from"),
    ],
)
def test_what_would_be_lost_is_refused_by_name(one, record, name):
    with pytest.raises(fp.InputError, match=f"a.jsonl: line 1: .*{name}"):
        one(record)


def test_a_records_variables_reach_its_template(tmp_path):
    oracle = tokenizer(tmp_path, "{{ enable_thinking }}{{ mood }}" + TEMPLATES["plain"])
    record = {"messages": [ASK, SAY], "enable_thinking": False}
    file = jsonl(tmp_path / "a.jsonl", [record | {"chat_template_kwargs": {"mood": "glad"}}])
    assert oracle.decode(read(file, tmp_path)[0][0]).startswith("Falseglad")


def test_a_cell_is_json_only_where_a_list_is_meant(tmp_path, folder, one):
    def row(field=None, **cells):
        (tmp_path / "a.csv").write_text(test_formats.cells([cells]))
        return read({"path": tmp_path / "a.csv", "field": field}, folder)[0]

    assert row("chat", chat=[ASK, SAY]) == row(prompt=[ASK], completion=[SAY])
    assert row("ids", ids=IDS["input_ids"], loss_mask=[True] * 4) == one(IDS)
    as_text = {"prompt": "a", "completion": json.dumps([SAY])}
    assert row(**as_text, tools=[]) == one(as_text)


def test_a_message_nested_too_deeply_gets_a_plain_message(tmp_path, folder):
    deep = '{"a": ' * 700 + "1" + "}" * 700
    call = f'{{"role": "assistant", "tool_calls": [{{"name": "f", "arguments": {deep}}}]}}'
    (tmp_path / "a.jsonl").write_text(f'{{"messages": [{call}]}}')
    with pytest.raises(fp.InputError, match="line 1: the record is nested too deeply"):
        read(tmp_path / "a.jsonl", folder)


def test_a_text_that_has_its_bos_or_eos_gets_no_second(tmp_path):
    backend = tokenizer(tmp_path, "").backend_tokenizer
    bos, eos, a = (backend.token_to_id(x) for x in ("<s>", "<e>", "a"))
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A <e>", special_tokens=[("<s>", bos), ("<e>", eos)]
    )
    backend.save(str(tmp_path / "tokenizer.json"))
    records = [{"text": text} for text in ("aa", "<s>aa", "aa<e>", "<s>aa<e>")]
    records += [{"prompt": "<s>a", "completion": "a"}]
    found = read(jsonl(tmp_path / "a.jsonl", records), tmp_path)
    assert [ids for ids, _ in found] == [[bos, a, a, eos]] * 5 and found[-1][1] == [X, X, a, eos]
    assert Tokenizer(tmp_path).prompt("<s>a") == Tokenizer(tmp_path).prompt("a") == [bos, a]


@pytest.mark.parametrize("seed", range(20))
def test_tight_rows_hold_each_record_whole_and_once_with_the_text_after_them(tmp_path, seed):
    rng = random.Random(seed)
    size, too_long = rng.randint(2, 12), rng.choice(["cut", "skip"])
    lengths = [1, *rng.choices(range(1, size + 3), k=rng.randint(0, 40))]
    file = jsonl(tmp_path / "a.jsonl", [{"input_ids": [i + 1] * n} for i, n in enumerate(lengths)])
    np.save(tmp_path / "a.npy", text := np.arange(100, 100 + rng.randint(1, 30)))
    dataset = fp.data.read([tmp_path / "a.npy", file], size, pack="tight", too_long=too_long)
    ids, _, positions, real = dataset.take(range(len(dataset)))
    assert ids[real][-len(text) :].tolist() == text.tolist()
    for i, length in enumerate(lengths):
        kept = min(length, size) * (length <= size or too_long == "cut")
        assert positions[ids == i + 1].tolist() == list(range(kept))
        assert (ids == i + 1).any(1).sum() == bool(kept)
    in_order = fp.data.read(tmp_path / "a.npy", size).fingerprint
    assert fp.data.read(tmp_path / "a.npy", size, pack="tight").fingerprint == in_order


@pytest.mark.parametrize(("median", "spread"), [(75, 0.8), (100, 0.5), (88, 0.3)])
def test_records_of_a_chats_length_fill_tight_rows(tmp_path, median, spread):
    lengths = np.random.default_rng(0).lognormal(np.log(median), spread, 1500).astype(int) + 1
    file = jsonl(tmp_path / "a.jsonl", [{"input_ids": [1] * n} for n in lengths])
    loose, tight = (fp.data.read(file, 256, pack=x, too_long="skip") for x in (True, "tight"))
    assert loose.tokens == tight.tokens
    assert loose.tokens / len(loose) < 0.85 * 256 and tight.tokens / len(tight) >= 0.98 * 256
