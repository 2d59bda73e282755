"""The expected numbers: transformers on one device, in true float64 where asked."""

import copy
import json
import re
import tempfile
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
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
DEEPSEEK = {
    "n_routed_experts": 6,
    "n_shared_experts": 2,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 11,
    "first_k_dense_replace": 1,
}
LATENT = DEEPSEEK | {
    "num_key_value_heads": None,
    "q_lora_rank": 7,
    "kv_lora_rank": 10,
    "qk_nope_head_dim": 6,
    "qk_rope_head_dim": 4,
    "v_head_dim": 7,
    "n_group": 3,
    "topk_group": 2,
    "routed_scaling_factor": 1.7,
}
FAMILIES = {
    "llama": {},
    "qwen3": {},
    "mixtral": {"num_local_experts": 6, "num_experts_per_tok": 2},
    "qwen3_moe": {"num_experts": 5, "num_experts_per_tok": 3, "moe_intermediate_size": 11},
    "gpt2": {"n_inner": 21, "n_positions": 64, "bos_token_id": 1, "eos_token_id": 2}
    | {"embd_pdrop": 0.0, "attn_pdrop": 0.0, "resid_pdrop": 0.0},
    "mistral": {"sliding_window": 3},
    "qwen2": {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1},
    "deepseek": DEEPSEEK,
    "deepseek_v2": LATENT | {"topk_method": "group_limited_greedy"},
    "deepseek_v3": LATENT | {"n_routed_experts": 9, "num_hidden_layers": 3},
    "phi3": {"pad_token_id": 0, "eos_token_id": 2, "sliding_window": 5},
    "olmo2": {"eos_token_id": 2},
    "olmoe": {"num_experts": 5, "num_experts_per_tok": 2, "head_dim": 4, "eos_token_id": 2},
    "qwen2_moe": {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 11}
    | {"shared_expert_intermediate_size": 13},
    "minimax_m2": {"num_local_experts": 5, "num_experts_per_tok": 2, "partial_rotary_factor": 0.5}
    | {"bos_token_id": 1, "eos_token_id": 2},
    "glm4_moe": DEEPSEEK | {"use_qk_norm": True, "attention_bias": True},
}
DELTA = {
    # A document's first outputs can be nearly 0. With the usual 1e-6, their norm magnifies
    # gradients and their rounding a hundredfold.
    "rms_norm_eps": 1e-2,
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 6,
    "linear_conv_kernel_dim": 3,
}
DELTA |= {"linear_key_head_dim": 5, "linear_value_head_dim": 7, "full_attention_interval": 2}
SPARSE = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 11}
SPARSE |= {"shared_expert_intermediate_size": 13}
GEMMA4 = {"sliding_window": 3, "global_head_dim": 12, "final_logit_softcapping": 1.5}
GEMMA4 |= {"hidden_size_per_layer_input": 5, "vocab_size_per_layer_input": VOCAB}
STRETCHED = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 3}
# Their tensors are cut up in too many ways for `by_path`, and some read across documents.
CUT_UP = {
    "gpt_oss": {"num_local_experts": 5, "num_experts_per_tok": 2, "sliding_window": 3},
    "qwen3_next": DELTA | SPARSE,
    "qwen3_5_text": DELTA,
    "qwen3_5_moe_text": DELTA | SPARSE,
    "gemma3_text": {"sliding_window": 3, "sliding_window_pattern": 2, "query_pre_attn_scalar": 5},
    "gemma4_text": GEMMA4,
    "ministral3": {
        "rope_parameters": STRETCHED | {"llama_4_scaling_beta": 0.4, "rope_theta": 50.0}
    },
}
FAMILIES |= CUT_UP


class Float64(TorchFunctionMode):
    """transformers casts norms, softmaxes and angles to float32; this turns those into float64."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        def widen(x):
            return torch.float64 if x is torch.float32 else x

        func = torch.Tensor.double if func is torch.Tensor.float else func
        return func(*map(widen, args), **{k: widen(v) for k, v in (kwargs or {}).items()})


@contextmanager
def float64():
    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)  # frequencies come from dividing integers
    try:
        with Float64():
            yield
    finally:
        torch.set_default_dtype(default)


@dataclass
class Reference:
    model: torch.nn.Module
    folder: Path

    @classmethod
    def random(cls, family, folder, **config):
        """In eval mode: dropout, if asked for, is in the saved config alone."""
        import transformers

        config = copy.deepcopy(TINY | FAMILIES[family] | config)
        if family == "gpt2":
            del config["num_key_value_heads"], config["head_dim"], config["intermediate_size"]
        if "qk_rope_head_dim" in config:
            del config["head_dim"]
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(
                "llama" if family == "deepseek" else family, **config
            ),
            attn_implementation="eager" if family == "gpt_oss" else "sdpa",
            experts_implementation="eager",
        )
        if family == "deepseek":
            _add_deepseek_experts(model)
        with torch.no_grad():
            for name, p in _tensors(model):  # ones and zeros would hide mistakes
                gain = "norm" in name or bool(re.search(r"ln_\w\.weight", name))
                gain = gain or name.endswith(("scale", "scalar"))
                p.normal_(float(gain), 0.2 if p.ndim == 1 else max(1, p.shape[-1]) ** -0.5)
                p.mul_(6 if family == "gpt_oss" and "gate_up" in name else 1)  # up to its clamps
                p.mul_(0.3 if family == "gemma4_text" and "q_norm" in name else 1)  # or it is sharp
        model.save_pretrained(folder)
        if family == "deepseek":
            _save_as_deepseek(folder)
        return cls(model.eval(), folder)

    def trainee(self, dtype=torch.float64):
        """A copy of the model, and its loss as a function of a batch's arrays."""
        model = copy.deepcopy(self.model).to(dtype)
        mode = float64 if dtype == torch.float64 else nullcontext
        with mode():
            if rotary := getattr(model.base_model, "rotary_emb", None):
                model.base_model.rotary_emb = type(rotary)(model.config)
            for table in (x for x in model.modules() if hasattr(x, "scalar_embed_scale")):
                table.embed_scale = torch.tensor(table.scalar_embed_scale)

        def loss(ids, labels, positions=None):
            if positions is not None:
                labels = labels.masked_fill(positions == 0, -100)
            with mode():
                if positions is not None and model.config.model_type in CUT_UP:
                    return document_by_document(model, ids, labels, positions)
                return model(ids, labels=labels, position_ids=positions, use_cache=False).loss

        return model, loss

    def gradients(self, arrays, dtype=torch.float64):
        model, loss = self.trainee(dtype)
        value = loss(*arrays)
        value.backward()
        if model.config.model_type in CUT_UP:
            return value.detach(), gradients_as_read(model)
        return value.detach(), by_path(model, lambda p: p.grad if p.grad is not None else p * 0)


def document_by_document(model, ids, labels, positions):
    starts = (positions.flatten() == 0).nonzero()[1:, 0].tolist()
    total = 0
    for x, y in zip(*(z.flatten().tensor_split(starts) for z in (ids, labels)), strict=True):
        logits = model(x[None], use_cache=False).logits[0, :-1]
        total = total + torch.nn.functional.cross_entropy(logits, y[1:], reduction="sum")
    return total / (labels[positions > 0] >= 0).sum()


def gradients_as_read(model):
    """They go where weights of the same names do. Were that wrong, the loss would show it."""
    import fn_parallel as fp
    from fn_parallel import models

    for x in model.state_dict(keep_vars=True).values():
        x.data = torch.zeros_like(x) if x.grad is None else x.grad
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        read = models.from_pretrained(folder).load(
            fp.Spec(mesh={"a": 1}), fp.Mesh({"a": 1}), "fp64"
        )
    return {path: x.local for path, x in fp.leaves(read).items()}


def _add_deepseek_experts(llama):
    """transformers lacks the first DeepSeek, which is its Llama with its DeepSeek-V2's experts."""
    from transformers import DeepseekV2Config
    from transformers.models.deepseek_v2.modeling_deepseek_v2 import DeepseekV2Moe

    c = llama.config
    sizes = {key: getattr(c, key) or 0 for key in ("hidden_size", *DEEPSEEK)}
    v2 = DeepseekV2Config(**sizes, num_attention_heads=1, experts_implementation="eager")
    for i, layer in enumerate(llama.model.layers):
        if i >= c.first_k_dense_replace and i % getattr(c, "moe_layer_freq", 1) == 0:
            layer.mlp = DeepseekV2Moe(v2)
            if getattr(c, "norm_topk_prob", False) and c.num_experts_per_tok > 1:
                layer.mlp.gate.register_forward_hook(
                    lambda _, __, out: (out[0], out[1] / out[1].sum(1, keepdim=True), out[2])
                )


def _save_as_deepseek(folder):
    config = json.loads((folder / "config.json").read_text())
    config |= {"model_type": "deepseek", "architectures": ["DeepseekForCausalLM"]}
    (folder / "config.json").write_text(json.dumps(config))
    tensors = {}
    for name, x in load_file(folder / "model.safetensors").items():
        stem, _, fused = name.partition(".experts.")
        if not fused:
            tensors[name] = x
            continue
        kinds = fused.split("_")[:-1]
        for kind, stack in zip(kinds, x.chunk(len(kinds), 1), strict=True):
            tensors |= {
                f"{stem}.experts.{i}.{kind}_proj.weight": w.clone() for i, w in enumerate(stack)
            }
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def _tensors(model):
    biases = [
        (name, x)
        for name, x in model.named_buffers()
        if "e_score" in name or "layer_scalar" in name
    ]
    return [*model.named_parameters(), *biases]


def by_path(model, pick=lambda p: p):
    """A transformers model's parameters and selection biases under our leaf paths."""
    found = {}
    for name, p in _tensors(model):
        x = pick(p).detach()
        x = x.t() if ".c_" in name else x  # GPT-2 keeps a matrix's inputs first
        if getattr(getattr(model, "config", None), "model_type", None) == "olmo2":
            name = name.replace("post_attention", "input").replace("feedforward", "attention")
        for theirs, ours in RENAMED.items():
            name = re.sub(theirs, ours, name)
        if name.endswith("gate_up"):
            found[name[:-3]], found[name[:-7] + "up"] = x.chunk(2, dim=-2)
        elif name.endswith("qkv"):
            keys = model.config.num_key_value_heads * model.config.head_dim
            parts = x.split([len(x) - 2 * keys, keys, keys])
            found |= {name[:-3] + n: y for n, y in zip("qkv", parts, strict=True)}
        elif "c_attn" in name:
            found |= {name.replace("c_attn", n): y for n, y in zip("qkv", x.chunk(3), strict=True)}
        elif x.numel():
            found[name] = x
    return found


RENAMED = {
    r"^(model|transformer)\.|\.weight$": "",
    r"\.bias$": "_bias",
    r"^h\.": "layers.",
    r"embed_tokens|wte": "embed",
    r"wpe": "positions",
    r"lm_head": "head",
    r"ln_f": "norm",
    r"input_layernorm|ln_1": "attn_norm",
    r"post_attention_layernorm|ln_2": "mlp_norm",
    r"self_attn": "attn",
    r"attn\.c_proj": "attn.o",
    r"c_proj": "down",
    r"c_fc": "up",
    r"mlp\.gate$": "moe.router",
    r"mlp\.(gate\.)?e_score_correction": "moe.selection",
    r"mlp\.experts": "moe.experts",
    r"mlp\.shared_expert_gate": "moe.shared_router",
    r"mlp\.shared_experts?": "moe.shared",
    r"_a_layernorm": "_latent_norm",
    r"_a_proj(_with_mqa)?": "_latent",
    r"(_b)?_proj": "",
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
