"""Work that several test files give to the ranks."""

import torch

import fn_parallel as fp
from fn_parallel import models, optim
from tests.pool import wholes


def prepare(spec, mesh, folder, arrays, precision="fp64", trainable="*"):
    model = models.from_pretrained(folder)
    params = optim.train_only(model.load(spec, mesh, precision), trainable)
    return model, params, fp.data.batch(arrays[0], spec, mesh, *arrays[1:])


def gradients(spec, mesh, folder, arrays, micro_batches=1, precision="fp64", trainable="*"):
    model, params, batch = prepare(spec, mesh, folder, arrays, precision, trainable)
    (loss, aux), grads = fp.value_and_grad(model.loss, micro_batches)(params, batch, fp.key(0))
    norms = {order: fp.global_norm(grads, order) for order in (1, 2, 3.5, torch.inf)}
    return {"loss": loss, "aux": aux, "norms": norms, "grads": wholes(grads)}


def make_step(model, tx, micro_batches=1):
    def step(state, batch):
        (loss, _), grads = fp.value_and_grad(model.loss, micro_batches)(state.params, batch)
        updates, opt_state = tx.update(grads, state.opt_state, state.params)
        params = optim.apply_updates(state.params, updates)
        return fp.State(params, opt_state, state.step + 1, state.key), loss

    return step


def start(params, tx):
    return fp.State(params, tx.init(params), 0, fp.key(0))


def refusal(action):
    """The message of the InputError that `action` raises."""
    try:
        action()
    except fp.InputError as error:
        return str(error)
    return None
