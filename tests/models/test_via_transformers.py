"""Models that run transformers' own code, by their folder or as a module."""

import json
import shutil
from functools import cache

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file, save_file

import fn_parallel as fp
from benchmarks import families, tiny_configs
from fn_parallel import models, optim, tools
from fn_parallel.storage import hub
from tests import oracle
from tests.pool import wholes

ONE = fp.Spec(mesh={"a": 1}), fp.Mesh({"a": 1})
TWO = {"mesh": {"dp": 2}, "batch": "dp", "split": {"experts": "dp"}, "zero": {"stage": 3}}
ATTENTION, EXPERTS, BOTH = (
    ", on our attention",
    ", on our experts",
    ", on our attention and experts",
)
SAMPLE = {
    "nemotron_h": (BOTH, "no"),
    "deepseek_v4": (EXPERTS, "no"),
    "llama4_text": (ATTENTION, "yes"),
    "granitemoe": (BOTH, "yes"),
    "ernie4_5_moe": (BOTH, "yes"),
    "minimax_m3_vl_text": (EXPERTS, "no"),  # its blocks of keys cross documents
    "gemma2": ("", "yes"),  # caps on its scores and its logits
    "phi": (ATTENTION, "yes"),  # a bias on its head
    "hrm_text": (ATTENTION, "yes"),  # its files join what its modules have apart
    "roberta": (ATTENTION, "no"),  # it counts positions from 2
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @cache
    def save(kind):
        families.save_random(kind, folder := tmp_path_factory.mktemp(kind))
        return folder

    return save


def compared(spec, mesh, kind, folder):
    return tuple(families.compare(kind, folder, spec, mesh)[2:4])


@pytest.mark.slow
@pytest.mark.parametrize("kind", SAMPLE)
def test_a_step_and_its_export_are_transformers(ranks, saved, tmp_path, kind):
    folder = shutil.copytree(saved(kind), tmp_path / kind)
    ours, packs = SAMPLE[kind]
    assert ranks(TWO, compared, kind, folder)[0] == (f"through transformers{ours}", packs)


def elements_read(spec, mesh, folder):
    model, read, real = models.from_pretrained(folder), [], hub.Tensors.read
    assert all(x.is_meta for x in model._copies.pattern.parameters())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(hub.Tensors, "read", lambda *x: (read.append(x[-1].numel()), real(*x)))
        params = model.load(spec, mesh)
    split = [path for path, x in params.items() if x.layout.split[0].size > 1]
    return sum(read), sum(x.local.numel() for x in params.values()), split


def test_a_rank_reads_only_its_parts_and_experts_are_split(ranks, saved):
    for read, held, split in ranks(TWO, elements_read, saved("ernie4_5_moe")):
        assert read == held and len(split) == 6 and all(".experts." in path for path in split)


def balanced_step(spec, mesh, folder, over, as_module=False):
    model = models.from_module(families.their_model(folder)) if as_module else None
    model = (model or models.from_pretrained(folder)).balanced(0.3, over, 0.2, 0.01)
    params, batch = model.load(spec, mesh, "fp64"), fp.data.batch(oracle.rows(3)[0], spec, mesh)
    (loss, aux), grads = fp.value_and_grad(model.loss, 2)(params, batch)
    moved = wholes(model.update_biases(params, aux))
    moved = {path: x - params[path].whole() for path, x in moved.items() if "e_score" in path}
    return {"loss": loss} | aux | wholes(grads) | moved


@pytest.mark.slow
def test_the_moe_keys_follow_their_formulas_under_any_spec(ranks, saved):
    folder = saved("dots1")  # which has sigmoid scores, and no auxiliary loss of its own
    alone = balanced_step(*ONE, folder, "sequence")
    module, seen = families.their_model(folder), []
    for layer in (
        module.model.layers[1:] if module.config.first_k_dense_replace else module.model.layers
    ):
        layer.mlp.gate.register_forward_hook(lambda _, __, out: seen.append(out))
    module(oracle.rows(3)[0], use_cache=False)
    load = torch.stack([F.one_hot(x[2], 6).sum(1).view(3, 9, 6).sum(1) for x in seen])
    scores = F.normalize(torch.stack([x[0].sigmoid() for x in seen]), 1, 2).view(-1, 3, 9, 6)
    expected = 6 * (load / 18 * scores.mean(2)).sum((0, 2)).mean()
    assert alone["balance_loss"].item() == pytest.approx(expected.item(), rel=1e-5)
    assert alone["expert_load"].equal(load.sum(1))
    last = [x for path, x in alone.items() if "e_score" in path][-1]
    assert last.allclose(0.01 * (9 - load[-1].sum(0)).sign().double())
    spec = TWO | {"remat": "full"}  # in its second micro-batch a rank has no row
    for over in "sequence", "micro_batch":
        got = ranks(spec, balanced_step, folder, over, over == "sequence")[1]
        oracle.assert_same(got, balanced_step(*ONE, folder, over), 1e-6)


def generated(spec, mesh, folder, prompts):
    model = models.from_pretrained(folder)
    return model.generate(model.load(spec, mesh, "fp64"), prompts, spec, max_new_tokens=4)


@pytest.mark.slow
@pytest.mark.parametrize("prompts", [[[5, 9, 4], [7], [8, 8]], [[6, 3]]])
def test_it_generates_what_transformers_does(ranks, saved, prompts):
    module, expected = families.their_model(saved("granitemoe")), []
    for ids in map(list, prompts):
        for _ in range(4):
            ids.append(int(module(torch.tensor([ids])).logits[0, -1].argmax()))
        expected.append(ids[-4:])
    assert ranks(TWO, generated, saved("granitemoe"), prompts) == [expected] * 2


def test_the_loss_never_holds_all_the_logits(saved):
    """Through a plan, whose dry run also shows that the step reads no value."""
    config = json.loads((saved("granitemoe") / "config.json").read_text())
    config |= {"vocab_size": 2**18, "logits_scaling": 3.0, "max_position_embeddings": 2**16}
    spec = fp.Spec(mesh={"dp": 2, "tp": 2}, batch="dp", split={"experts": "dp", "mlp": "tp"})
    planned = tools.plan(tools.Job(models.from_config(config), optim.muon(0.1)), spec, (2, 2**16))
    assert planned.ranks[0].peak < 2**16 * 2**18  # half of them in 16 bits
    assert [note[:24] for note in planned.notes] == [
        "GraniteMoeForCausalLM ru",
        'the ranks along "tp" rep',
        "split.mlp has no effect:",
    ]


def with_lora(model):
    params = model.load(*ONE, "fp32")
    noise = {p: fp.tree_map(lambda x: torch.randn_like(x) / 9, x) for p, x in params.items()}
    return params | {path: x for path, x in noise.items() if "lora_b" in path.lower()}


@pytest.mark.parametrize("kind", ["deepseek_v32", "mllama", "bart"])
def test_just_the_weights_that_get_no_gradient_are_frozen(saved, kind):
    theirs = families.their_model(saved(kind))
    theirs(oracle.rows(2)[0], use_cache=False).logits.sum().backward()
    idle = {name for name, x in theirs.named_parameters() if x.grad is None}
    params = models.from_pretrained(saved(kind)).params
    assert idle and idle == {path for path, x in params.items() if x.frozen and not x.buffer}


@pytest.mark.parametrize("kind", ["opt", "gptj", "gpt_neo", "mpt"])
def test_more_positions_than_a_model_has_are_refused(saved, kind):
    model = models.from_pretrained(saved(kind))
    params, ids = model.load(*ONE), torch.full([1, 65], 5)
    assert model.logits(params, fp.data.batch(ids[:, :64], *ONE)).isfinite().all()
    with pytest.raises(fp.InputError, match="Use shorter rows"):
        model.logits(params, fp.data.batch(ids, *ONE))


def test_a_plan_takes_factors_that_autocast_would_narrow(saved):
    job = tools.Job(models.from_pretrained(saved("openai-gpt")), optim.sgd(0.1))
    assert tools.plan(job, ONE[0], (2, 11)).ranks[0].flops > 0


def test_a_module_may_cast_its_buffer(saved):
    model, batch = models.from_pretrained(saved("ctrl")), fp.data.batch(oracle.rows(2)[0], *ONE)
    wide, narrow = (
        fp.evaluate(model.loss)(model.load(*ONE, x), batch)[0] for x in ("fp32", "bf16")
    )
    assert float(narrow) == pytest.approx(float(wide), rel=0.02)


def test_an_adapter_on_a_shared_block_is_not_offered_to_peft(saved, tmp_path):
    model = models.lora(models.from_pretrained(saved("zamba2")), 2)
    with pytest.raises(fp.InputError, match=r"peft cannot adapt .*shared_transformer"):
        model.export(model.load(*ONE), tmp_path / "adapter", adapter=True)


@pytest.mark.parametrize(
    "kind",
    ["ernie4_5_moe", *(pytest.param(x, marks=pytest.mark.slow) for x in ("jamba", "mamba2"))],
)
def test_lora_exports_merged_and_for_peft(saved, tmp_path, kind):
    model = models.lora(models.from_pretrained(source := saved(kind)), 2)
    params, ids = with_lora(model), oracle.rows(2)[0]
    ours = model.logits(params, fp.data.batch(ids, *ONE))
    model.export(params, tmp_path / "merged")
    model.export(params, tmp_path / "adapter", adapter=True)
    load = transformers.AutoModelForCausalLM.from_pretrained
    assert not load(source)(ids, use_cache=False).logits.allclose(ours, atol=1e-2)
    for theirs in (
        load(tmp_path / "merged"),
        peft.PeftModel.from_pretrained(load(source), tmp_path / "adapter"),
    ):
        torch.testing.assert_close(theirs(ids, use_cache=False).logits, ours, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "options", [{"init_lora_weights": "pissa"}, {"use_dora": True, "modules_to_save": ["norm"]}]
)
def test_a_module_that_peft_has_wrapped_exports_what_it_computes(saved, tmp_path, options):
    load, ids = transformers.AutoModelForCausalLM.from_pretrained, oracle.rows(2)[0]
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "o_proj"], **options)
    model = models.from_module(peft.get_peft_model(load(source := saved("granitemoe")), config))
    params = with_lora(model)
    ours = model.logits(params, fp.data.batch(ids, *ONE))
    model.export(params, tmp_path / "merged")
    model.export(params, tmp_path / "adapter", adapter=True)
    assert not load(source)(ids).logits.allclose(ours, atol=1e-2)
    for theirs in (
        load(tmp_path / "merged"),
        peft.PeftModel.from_pretrained(load(source), tmp_path / "adapter"),
    ):
        torch.testing.assert_close(theirs(ids).logits, ours, atol=1e-4, rtol=1e-4)
    assert families._names(tmp_path / "merged") == families._names(source)


@pytest.mark.parametrize("kind", ["nemotron_h", "apertus", "ernie4_5_moe"])
def test_fresh_weights_are_drawn_as_transformers_draws_them(kind):
    config = tiny_configs.tiny(kind)
    theirs = transformers.AutoModelForCausalLM.from_config(config).state_dict()
    model = models.from_config(json.loads(config.to_json_string()))
    ours, other = (wholes(model.load(*ONE, seed=seed)) for seed in (0, 1))
    for path, x in ours.items():
        if theirs[path].numel() > 200 and theirs[path].std():
            assert 0.8 < x.std() / theirs[path].std() < 1.25 and not x.equal(other[path]), path
        elif not theirs[path].float().flatten().diff().any():
            assert x.equal(theirs[path].to(x)), path


LONG = {"rope_type": "longrope", "short_factor": [1.0, 1.5, 2.0, 3.0], "long_factor": [9.0] * 4}
BEYOND_THE_TRIAL = {
    "llama4_text": {"floor_scale": 12, "attention_chunk_size": 12, "no_rope_layers": [1, 0, 1, 0]},
    "granite": {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 50.0}},
    "arcee": {
        "rope_parameters": LONG | {"rope_theta": 50.0, "original_max_position_embeddings": 30}
    },
}


@pytest.mark.parametrize("kind", BEYOND_THE_TRIAL)
def test_long_packed_rows_give_each_document_what_it_gets_alone(tmp_path, monkeypatch, kind):
    monkeypatch.setitem(tiny_configs.OWN, kind, BEYOND_THE_TRIAL[kind])
    families.save_random(kind, tmp_path)
    model, theirs, ids = (
        models.from_pretrained(tmp_path),
        families.their_model(tmp_path),
        oracle.rows(1, 70)[0],
    )
    params, positions = model.load(*ONE, "fp64"), torch.cat([torch.arange(n) for n in (19, 29, 22)])
    ours = model.logits(params, fp.data.batch(ids, *ONE, positions=positions[None]))
    alone = torch.cat([theirs(x, use_cache=False).logits for x in ids.split([19, 29, 22], 1)], 1)
    torch.testing.assert_close(ours, alone, atol=1e-5, rtol=0)
    if kind != "llama4_text":  # whose frequencies would follow a rank's longest row
        with pytest.raises(fp.InputError, match="short RoPE, too few for 70"):
            model.loss(params, fp.data.batch(ids, *ONE))


def test_a_module_around_a_model_exports_no_folder_that_loads_as_random_weights(saved, tmp_path):
    module = torch.nn.Sequential(families.their_model(saved("phi")))
    module.config = module[0].config
    model = models.from_module(
        module, lambda call, batch: (call(batch["tokens"]).logits.sum(), 1, None)
    )
    model.export(model.load(*ONE), tmp_path)
    with pytest.raises(ValueError, match="modified_phi"):
        families.their_model(tmp_path)


def test_a_fresh_table_of_experts_uses_them_all():
    model = models.from_config(json.loads(tiny_configs.tiny("deepseek_v4").to_json_string()))
    tables = [x for name, x in model._copies.pattern.named_buffers() if "tid2eid" in name]
    assert tables and all(len(x.unique()) == 6 and (x[:, 0] != x[:, 1]).all() for x in tables)


def changed(tensors, name):
    del tensors[name]
    return tensors


EXPERT = "model.layers.1.mlp.experts.3.up_proj.weight"
BAD = {
    "nor a causal language model.*never run": ({"model_type": "mine", "auto_map": {}}, dict),
    "limit is 4096": ({"num_hidden_layers": 10**9}, dict),
    "quantization_config": ({"quantization_config": {"quant_method": "awq"}}, dict),
    "no place for the tensor": ({"num_hidden_layers": 3}, dict),
    "calls for model.layers.1.mlp.experts.gate_up_proj": ({}, lambda x: changed(x, EXPERT)),
    r"\[97, 32\], one of": ({"vocab_size": 99}, dict),
    "ties": ({}, lambda x: x | {"lm_head.weight": x["model.embed_tokens.weight"] + 1}),
}


@pytest.mark.parametrize("cause", BAD)
def test_files_that_disagree_are_refused(saved, tmp_path, cause):
    source, (config, change) = saved("ernie4_5_moe"), BAD[cause]
    config = json.loads((source / "config.json").read_text()) | config
    (tmp_path / "config.json").write_text(json.dumps(config))
    save_file(change(load_file(source / "model.safetensors")), tmp_path / "model.safetensors")
    with pytest.raises(fp.InputError, match=cause):
        models.from_pretrained(tmp_path).load(*ONE)


def test_a_kernel_that_a_config_names_is_not_fetched(saved):
    config = json.loads((saved("phi") / "config.json").read_text())
    model = models.from_config(config | {"attn_implementation": "someone/kernels"})
    assert model._copies.pattern.config._attn_implementation == "sdpa"
