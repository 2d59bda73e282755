"""Which kind of model a module becomes."""

from torch import nn

from fn_parallel import InputError
from fn_parallel.models import via_transformers
from fn_parallel.models.model import Model
from fn_parallel.models.modules.wrapper import Module, ModuleLoss, described


def from_module(module: nn.Module, loss: ModuleLoss | None = None) -> Model:
    """A model with a module's weights as leaves, named as in its state dict. Tied ones are one.

    `loss(call, batch) -> (sum, count, aux)` gets a function that calls the module. By default the
    module maps token ids to logits, or is a causal language model of transformers.

    >>> _ = torch.manual_seed(0)
    >>> module = torch.nn.Sequential(torch.nn.Embedding(16, 8), torch.nn.Linear(8, 16))
    >>> list(models.from_module(module).params)
    ['0.weight', '1.weight', '1.bias']
    """
    floats = [x for x in module.state_dict().values() if x.is_floating_point()]
    if not floats or any(x.is_meta for x in floats):
        raise InputError("the module has no weights to start from. Build it on the CPU.")
    if not hasattr(getattr(module, "config", None), "to_json_string"):
        return Module(**described(module, loss))
    via_transformers.require("a module of transformers")
    from fn_parallel.models.via_transformers import model

    return model.from_module(module, loss)
