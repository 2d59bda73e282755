"""The manual's code runs, and imports go one way."""

import re

import pytest
from commands import ROOT, torchrun

import fn_parallel as fp
from fn_parallel import models, optim
from fn_parallel.cli import run

ALLOWED = {
    "core": set(),
    "engine": {"core"},
    "ops": {"core"},
    "io": {"core"},
    "optim": {"core", "engine"},
    "models": {"core", "engine", "ops", "io"},
}


def blocks(page, language):
    return re.findall(f"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.mark.parametrize("folder", ALLOWED)
def test_imports_go_one_way(folder):
    text = "".join(file.read_text() for file in (ROOT / "fn_parallel" / folder).rglob("*.py"))
    used = set(re.findall(r"(?:from|import) fn_parallel\.(\w+)", text))
    assert used and used - {folder} <= ALLOWED[folder]


def test_the_manual_lists_every_public_name():
    manual = (ROOT / "docs/step.md").read_text()
    modules = fp, fp.data, fp.ops, models, optim
    names = {name for module in modules for name in module.__all__} - {"data", "ops"}
    assert not {name for name in names if f"`{name}`" not in manual}


def test_the_manuals_files_load_and_show_the_defaults(tmp_path):
    (tmp_path / "spec.yaml").write_text(blocks("docs/spec.md", "yaml")[0])
    assert fp.Spec.load(tmp_path / "spec.yaml").min_ranks == 8
    (tmp_path / "run.yaml").write_text(blocks("docs/run.md", "yaml")[0])
    shown = run.read(tmp_path / "run.yaml", [])
    assert shown == run.read(None, [f"model={shown.model}", "data.path=corpus.txt", "steps=1000"])


def test_the_manuals_model_gives_the_same_numbers_on_two_ranks(tmp_path, capsys):
    code = blocks("docs/step.md", "python")[-1]
    (tmp_path / "model.py").write_text(code)
    exec(code, {})
    alone = re.findall(r"\d+\.\d+", capsys.readouterr().out)
    split = re.findall(r"\d+\.\d+", torchrun(2, tmp_path / "model.py").stdout)
    assert len(alone) == 2 and sorted(split) == sorted(alone * 2)
