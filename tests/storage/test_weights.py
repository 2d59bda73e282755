"""Weights are the same on every mesh, whether drawn, read from the hub's files, or restored."""

import json
import shutil
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

import fn_parallel as fp
from fn_parallel import models, optim
from fn_parallel.core import keys
from fn_parallel.core.errors import Failure
from fn_parallel.models import hub_names
from fn_parallel.storage import checkpoint, hub
from tests import jobs, oracle
from tests.commands import ROOT
from tests.pool import wholes

SINGLE = {"mesh": {"a": 1}}
SPLIT = {
    "mesh": {"a": 2, "b": 2},
    "split": {"experts": "a", "heads": "b", "expert_mlp": "b", "vocab": ["a", "b"]},
    "zero": {"stage": 3},
}


def loaded(spec, mesh, folder, seed=0):
    """The weights, and the elements that this rank read from the files and now holds."""
    read = []

    def counting(self, name, shape, box, out, real=hub.Tensors.read):
        read.append(torch.empty(shape, device="meta")[box].numel())
        real(self, name, shape, box, out)

    with mock.patch.object(hub.Tensors, "read", counting):
        params = models.from_pretrained(folder).load(spec, mesh, "fp32", seed)
    return wholes(params), sum(read), sum(x.local.numel() for x in fp.leaves(params).values())


@pytest.mark.parametrize("form", ["one file", "several files", "fused experts"])
@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
def test_each_rank_reads_only_its_parts(ranks, reference, tmp_path, family, form):
    model = reference(family).model
    model.save_pretrained(tmp_path, max_shard_size="20KB" if form == "several files" else "1GB")
    if form == "fused experts":
        save_file(model.state_dict(), tmp_path / "model.safetensors")
    assert (tmp_path / "model.safetensors.index.json").exists() == (form == "several files")
    results = ranks(SPLIT, loaded, tmp_path)
    for got, read, held in results:
        oracle.assert_same(got, oracle.by_path(model), 0)
        assert read == held
    assert sum(read for _, read, _ in results) == model.num_parameters()


def test_fresh_weights_are_the_same_on_every_mesh(ranks, reference, tmp_path):
    shutil.copy(reference("qwen3_moe").folder / "config.json", tmp_path)
    ((alone, read, _),) = ranks(SINGLE, loaded, tmp_path)
    for got, _, _ in ranks(SPLIT, loaded, tmp_path):
        oracle.assert_same(got, alone, 0)
    drawn = torch.cat([x.flatten() for x in alone.values() if x.ndim > 1])
    assert read == 0 and len(drawn.unique()) > 0.99 * len(drawn)  # no expert or layer repeats
    assert drawn.std() == pytest.approx(0.02, rel=0.03) and abs(drawn.mean()) < 1e-3
    assert (alone["norm"] == 1).all()
    assert not ranks(SINGLE, loaded, tmp_path, 1)[0][0]["embed"].equal(alone["embed"])


def test_keys_follow_splitmix64():
    # Its first output from the seeds 0 and 1234567.
    assert [int(keys._mix(torch.tensor(seed))) % 2**64 for seed in (0, 1234567)] == [
        0xE220A8397B1DCDAF,
        6457827717110365317,
    ]


def test_no_two_seeds_share_a_key_at_any_step():
    steps = torch.cat([fp.fold_in(fp.key(seed), torch.arange(50)) for seed in range(50)])
    assert len(steps.unique()) == 50 * 50


def test_a_head_that_contradicts_the_tie_is_refused(reference, tmp_path):
    shutil.copytree(reference("llama").folder, tmp_path, dirs_exist_ok=True)
    config = json.loads((tmp_path / "config.json").read_text()) | {"tie_word_embeddings": True}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(fp.InputError, match=r"lm_head\.weight differs"):
        loaded(fp.Spec.from_dict(SINGLE), fp.Mesh({"a": 1}), tmp_path)


def exported(spec, mesh, source, target):
    model = models.from_pretrained(source)
    with mock.patch.object(hub_names, "FILE_BYTES", 20_000):
        model.export(model.load(spec, mesh, "fp32"), target)


@pytest.mark.parametrize("family", oracle.FAMILIES)
def test_an_export_has_the_hubs_tensors(ranks, reference, tmp_path, family):
    ranks(SPLIT, exported, reference(family).folder, tmp_path)
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    got = {name: load_file(tmp_path / file)[name] for name, file in index.items()}
    oracle.assert_same(got, load_file(reference(family).folder / "model.safetensors"), 0)


def saved_or_restored(spec, mesh, source, folder):
    model, params, batch = jobs.prepare(spec, mesh, source, oracle.rows(3))
    tx = optim.chain(optim.clip_by_global_norm(1.0), optim.adamw(0.1))
    state = jobs.start(params, tx)._replace(key=fp.key(folder.exists()))
    if folder.exists():
        state = fp.load(state, folder)
    else:
        state, _ = jobs.make_step(model, tx)(state, batch)
        fp.save(state, folder)
    return {
        path: x for path, x in fp.leaves(state).items() if not isinstance(x, fp.Sharded)
    }, wholes(state)


def test_a_checkpoint_holds_each_part_once_and_loads_on_another_mesh(ranks, reference, tmp_path):
    source, folder = reference("mixtral").folder, tmp_path / "step"
    values, tensors = ranks(SPLIT | {"zero": {}}, saved_or_restored, source, folder)[0]
    other = {"mesh": {"a": 2, "b": 2}, "split": {"experts": ["a", "b"]}, "zero": {"stage": 1}}
    for spec in (SINGLE, other):
        for got_values, got in ranks(spec, saved_or_restored, source, folder):
            assert got_values == values and values["step"] == 1
            oracle.assert_same(got, tensors, 0)
    assert {file.suffix for file in folder.iterdir()} == {".safetensors", ".json"}
    stored = sum(x.numel() for f in folder.glob("*.safetensors") for x in load_file(f).values())
    assert stored == sum(x.numel() for x in tensors.values()) + 2  # and the norm and the key


def restoring(spec, mesh, source, folder):
    return jobs.refusal(lambda: saved_or_restored(spec, mesh, source, folder))


def test_a_damaged_checkpoint_is_named_on_every_rank(ranks, reference, tmp_path):
    source, folder = reference("mixtral").folder, tmp_path / "step"
    ranks(SPLIT, saved_or_restored, source, folder)
    file = sorted(folder.glob("*.safetensors"))[2]
    file.write_bytes(file.read_bytes()[:-4] + b"\xff" * 4)
    assert all(f"{file.name}: damaged" in text for text in ranks(SPLIT, restoring, source, folder))


def saving_to_a_full_disk(spec, mesh, source, folder):
    full = mock.patch.object(
        checkpoint, "digest_of", side_effect=OSError("No space left on device")
    )
    with full if mesh.rank == 2 else nullcontext(), pytest.raises(Failure) as failure:
        saved_or_restored(spec, mesh, source, folder)
    return str(failure.value)


def test_a_save_that_fails_on_one_rank_fails_on_all_and_leaves_nothing(ranks, reference, tmp_path):
    messages = ranks(SPLIT, saving_to_a_full_disk, reference("mixtral").folder, tmp_path / "step")
    assert all("No space left" in message for message in messages)
    assert not list(tmp_path.iterdir())


def test_a_stored_checkpoint_of_format_1_loads():
    """Two ZeRO ranks saved it after one step. Its files are also read here with safetensors."""
    folder, spec, mesh = ROOT / "tests/format-1", fp.Spec.from_dict(SINGLE), fp.Mesh({"a": 1})
    model = models.from_pretrained(folder)
    fresh = models.from_config(model.hf_config).load(spec, mesh, "fp64")
    first, second = map(load_file, sorted(folder.glob("shard-*")))
    for path, x in wholes(model.load(spec, mesh, "fp64")).items():
        parts = [shard[f"params.{path}"] for shard in (first, second)]
        assert x.equal(torch.cat(parts, int(len(parts[0]) == len(x))))
    tx = optim.chain(optim.clip_by_global_norm(1.0), optim.adamw(0.0))
    state = fp.load(jobs.start(fresh, tx), folder)
    assert state.step == state.opt_state[1].step == 1 and state.key == first["key"]
    # After one unclipped step, the first moment is a tenth of the gradient.
    norm = 10 * fp.global_norm(state.opt_state[1].mu)
    assert oracle.relative_error(norm, state.opt_state[0].norm) < 1e-5
