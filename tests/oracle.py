"""The expected numbers: transformers on one device, in true float64 where asked."""

import copy
import re
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.overrides import TorchFunctionMode

VOCAB = 37
# Sizes that few meshes divide.
TINY = {
    "vocab_size": VOCAB,
    "hidden_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "intermediate_size": 21,
}
FAMILIES = {
    "llama": {},
    "qwen3": {},
    "mixtral": {"num_local_experts": 6, "num_experts_per_tok": 2},
    "qwen3_moe": {"num_experts": 5, "num_experts_per_tok": 3, "moe_intermediate_size": 11},
}


class Float64(TorchFunctionMode):
    """transformers casts norms, softmaxes and angles to float32; this turns those into float64."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        def widen(x):
            return torch.float64 if x is torch.float32 else x

        func = torch.Tensor.double if func is torch.Tensor.float else func
        return func(*map(widen, args), **{k: widen(v) for k, v in (kwargs or {}).items()})


@dataclass
class Reference:
    model: torch.nn.Module
    folder: Path

    @classmethod
    def random(cls, family, folder, **config):
        import transformers

        config = transformers.AutoConfig.for_model(family, **TINY | FAMILIES[family] | config)
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(
            config, attn_implementation="sdpa", experts_implementation="eager"
        )
        with torch.no_grad():
            for name, p in model.named_parameters():  # ones and zeros would hide mistakes
                p.normal_(float("norm" in name), 0.2 if p.ndim == 1 else p.shape[-1] ** -0.5)
        model.save_pretrained(folder)
        return cls(model, folder)

    def trainee(self, dtype=torch.float64):
        """A copy of the model, and its loss as a function of a batch's arrays."""
        model = copy.deepcopy(self.model).to(dtype)
        mode = Float64 if dtype == torch.float64 else nullcontext
        with mode():
            default = torch.get_default_dtype()
            torch.set_default_dtype(dtype)  # the frequencies come from dividing integers
            model.model.rotary_emb = type(model.model.rotary_emb)(model.config)
            torch.set_default_dtype(default)

        def loss(ids, labels, positions=None):
            if positions is not None:
                labels = labels.masked_fill(positions == 0, -100)
            with mode():
                return model(ids, labels=labels, position_ids=positions, use_cache=False).loss

        return model, loss

    def gradients(self, arrays, dtype=torch.float64):
        model, loss = self.trainee(dtype)
        value = loss(*arrays)
        value.backward()
        return value.detach(), by_path(model, lambda p: p.grad if p.grad is not None else p * 0)


def by_path(model, pick=lambda p: p):
    """A transformers model's parameters under our leaf paths."""
    found = {}
    for name, p in model.named_parameters():
        name = name.removeprefix("model.").removesuffix(".weight").replace(".bias", "_bias")
        name = re.sub(r"mlp\.gate$", "moe.router", name).replace("mlp.experts", "moe.experts")
        for theirs, ours in RENAMED.items():
            name = name.replace(theirs, ours)
        x = pick(p).detach()
        if name.endswith("gate_up"):
            found[name[:-3]], found[name[:-7] + "up"] = x.chunk(2, dim=1)
        else:
            found[name] = x
    return found


RENAMED = {
    "embed_tokens": "embed",
    "lm_head": "head",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "mlp_norm",
    "self_attn": "attn",
    "_proj": "",
}


def rows(count, length=9, seed=0, vocab=VOCAB, packed=False):
    """Ids, labels of which each row hides a different share, and positions."""
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(vocab, (count, length), generator=generator)
    hidden = torch.rand(count, length, generator=generator) < torch.linspace(0, 0.8, count)[:, None]
    positions = torch.arange(length).repeat(count, 1)
    if packed:
        second = torch.randint(2, length, (count, 1), generator=generator)
        positions = torch.where(positions < second, positions, positions - second)
    return ids, ids.masked_fill(hidden, -100), positions


def norm(tensors, order=2):
    return torch.linalg.vector_norm(torch.cat([x.flatten() for x in tensors.values()]), order)


def assert_same(got, expected, tolerance=1e-10):
    """Leaf by leaf, in the largest difference."""
    assert got.keys() == expected.keys()
    errors = {path: float((got[path] - expected[path]).abs().max()) for path in expected}
    assert not {path: error for path, error in errors.items() if not error <= tolerance}


def relative_error(got, expected):
    return float((got.double() - expected.double()).norm() / expected.double().norm())
