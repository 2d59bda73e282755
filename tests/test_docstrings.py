"""Every public function has an example, and it runs on two ranks."""

import doctest
import inspect

import pytest
import torch

import fn_parallel as fp
from fn_parallel import models, optim, tools

CONFIG = {"model_type": "llama", "vocab_size": 16, "hidden_size": 8, "intermediate_size": 12}
CONFIG |= {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2}
MODULES = fp, fp.data, fp.ops, models, optim, tools
PUBLIC = [getattr(module, name) for module in MODULES for name in module.__all__]
PUBLIC += [x for name, x in vars(models.Model).items() if name[0] != "_"] + [fp.Mesh.open]


def test_every_public_function_has_an_example():
    functions = [x for x in PUBLIC if inspect.isfunction(x)]
    assert len(functions) > 50 and not [x for x in functions if ">>> " not in x.__doc__]


def failures(spec, _, folder):
    """The names that the examples use are those that docs/step.md lists."""
    report, runner, model = [], doctest.DocTestRunner(), models.from_config(CONFIG)
    names = {"torch": torch, "fp": fp, "models": models, "layers": models.layers, "optim": optim}
    with fp.Mesh.open(spec.mesh, ranks=[0, 1], device="cpu") as mesh:
        names |= {"tools": tools, "spec": spec, "mesh": mesh, "model": model, "folder": folder}
        names["batch"] = fp.data.batch(torch.arange(24).view(4, 6) % 16, spec, mesh)
        for each in filter(callable, PUBLIC):
            own = names | {"params": model.load(spec, mesh)}
            test = doctest.DocTestParser().get_doctest(each.__doc__, own, each.__name__, None, 0)
            runner.run(test, out=report.append)
    return runner.tries, "".join(report)


@pytest.mark.slow
def test_the_examples_print_what_they_show(ranks, tmp_path):
    for tries, report in ranks({"mesh": {"dp": 2}, "batch": "dp"}, failures, tmp_path):
        assert tries > 100 and not report, report
