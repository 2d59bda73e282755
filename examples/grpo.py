"""Reinforcement learning (GRPO): sample answers, score them, and favour the better ones.

torchrun --nproc-per-node 4 examples/grpo.py examples/specs/expert_parallel.yaml
MODEL=HuggingFaceTB/SmolLM2-135M-Instruct python examples/grpo.py examples/specs/data_parallel.yaml
"""

import os
import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import fn_parallel as fp
from fn_parallel import models, optim, tools

NAME = os.environ.get("MODEL")
SAMPLES, NEW_TOKENS, STEPS, CLIP = 8, 12, 12, 0.2
QUESTIONS = "Tell me about the sea.", "What is a tree?", "Describe a city.", "Who was Euclid?"

spec = fp.Spec.load(sys.argv[1])
model = models.from_pretrained(NAME or Path(__file__).parent / "tiny-moe")
if NAME:
    from transformers import AutoTokenizer

    tokenizer: Any = AutoTokenizer.from_pretrained(NAME)
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    decode, stop = tokenizer.decode, [tokenizer.eos_token_id]
else:  # the tiny model's tokens are bytes
    prompts, stop = [list(question.encode()) for question in QUESTIONS], []

    def decode(ids: list[int]) -> str:
        return bytes(ids).decode("latin-1")


def reward(answer: str) -> float:
    """The share of it that is vowels."""
    return sum(letter in "aeiou" for letter in answer.lower()) / max(1, len(answer))


def grpo(log_probs_BS: Tensor, batch: fp.Batch) -> tuple[Tensor, Tensor, Any]:
    """PPO's clipped ratio for each token, with the advantage of its whole answer."""
    ratio_BS, gain_B1 = (log_probs_BS - batch["as_sampled"]).exp(), batch["advantage"]
    worse_BS = torch.minimum(ratio_BS * gain_B1, ratio_BS.clamp(1 - CLIP, 1 + CLIP) * gain_B1)
    is_new_BS = batch["targets"] >= 0
    return -(worse_BS * is_new_BS).sum(), is_new_BS.sum(), None


def batch_of(answers: list[Any], rewards_PN: Tensor, mesh: fp.Mesh) -> fp.Batch:
    shape = len(answers), max(map(len, prompts)) + NEW_TOKENS  # the same in every step
    ids, labels = torch.zeros(shape, dtype=torch.int64), torch.full(shape, -100)
    as_sampled, real = torch.zeros(shape), torch.zeros(shape, dtype=torch.bool)
    for row, answer in enumerate(answers):
        prompt = prompts[row // SAMPLES]
        start, end = len(prompt), len(prompt) + len(answer.tokens)
        ids[row, :end], real[row, :end] = torch.tensor(prompt + answer.tokens), True
        labels[row, start:end] = ids[row, start:end]
        as_sampled[row, start - 1 : end - 1] = torch.tensor(answer.log_probs)  # as targets lie
    advantage = (rewards_PN - rewards_PN.mean(1, True)) / (rewards_PN.std(1, keepdim=True) + 1e-6)
    arrays = {"as_sampled": as_sampled, "advantage": advantage.view(-1, 1)}
    return fp.data.batch(ids, spec, mesh, labels, real=real, arrays=arrays)


tx = optim.chain(optim.clip_by_global_norm(1.0), optim.adamw(5e-5 if NAME else 2e-2))
job = tools.Job(model.with_objective(grpo), tx, micro_batches=2)
step = fp.jit(job.step)

with fp.Mesh.open(spec.mesh) as mesh:
    state = job.start(spec, mesh)
    for number in range(1, STEPS + 1):
        options: Any = {"max_new_tokens": NEW_TOKENS, "seed": number, "stop": stop}
        answers = model.sample(state.params, prompts, spec, samples=SAMPLES, **options)
        rewards_PN = torch.tensor([reward(decode(x.tokens)) for x in answers]).view(-1, SAMPLES)
        state, _ = step(state, batch_of(answers, rewards_PN, mesh))
        if mesh.rank == 0:
            print(f"step {number}: reward {rewards_PN.mean():.4f}", flush=True)
