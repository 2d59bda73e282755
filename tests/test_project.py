"""The manual's code runs, and imports go one way."""

import inspect
import re

import pytest
from commands import ROOT
from test_examples import script

import fn_parallel as fp
from fn_parallel import models, optim, tools
from fn_parallel.cli import run

ALLOWED = {
    "core": set(),
    "engine": {"core"},
    "ops": {"core"},
    "io": {"core"},
    "optim": {"core", "engine", "ops"},
    "models": {"core", "engine", "ops", "io"},
    "tools": {"core", "engine", "ops", "io", "models", "optim"},
}
PAGES = sorted((ROOT / "docs").glob("*.md"))


def blocks(page, language):
    return re.findall(f"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.mark.parametrize("folder", ALLOWED)
def test_imports_go_one_way(folder):
    text = "".join(file.read_text() for file in (ROOT / "fn_parallel" / folder).rglob("*.py"))
    used = set(re.findall(r"(?:from|import) fn_parallel\.(\w+)", text))
    assert used and used - {folder} <= ALLOWED[folder]


def test_the_manual_lists_every_public_name():
    manual = (ROOT / "docs/step.md").read_text()
    modules = fp, fp.data, fp.ops, models, optim, tools
    names = {name for module in modules for name in module.__all__} - {"data", "ops"}
    assert not {name for name in names if f"`{name}`" not in manual}
    public = [getattr(module, name) for module in modules for name in module.__all__]
    assert all(inspect.getdoc(each) for each in public)


def test_the_manuals_files_load_and_show_the_defaults(tmp_path):
    (tmp_path / "spec.yaml").write_text(blocks("docs/spec.md", "yaml")[0])
    assert fp.Spec.load(tmp_path / "spec.yaml").min_ranks == 16
    (tmp_path / "run.yaml").write_text(blocks("docs/run.md", "yaml")[0])
    shown = run.read(tmp_path / "run.yaml", [])
    assert shown == run.read(None, [f"model={shown.model}", "data.path=corpus.txt", "steps=1000"])


@pytest.mark.parametrize(
    "page", ["README.md", "docs/migrating.md", "docs/models.md", "docs/data.md"]
)
def test_the_manuals_other_files_load(tmp_path, page):
    (text,) = blocks(page, "yaml")
    (tmp_path / "file.yaml").write_text(text)
    if "mesh" in text:
        assert fp.Spec.load(tmp_path / "file.yaml").min_ranks > 1
    else:
        shown = run.read(tmp_path / "file.yaml", ["model=any"], needs_data=False)
        assert shown.lora == run.Lora() or len(shown.data.path) == 2


@pytest.mark.parametrize("page", [p.name for p in PAGES if "```python" in p.read_text()])
def test_the_manuals_code_prints_the_same_on_two_ranks(ranks, tmp_path, page):
    code = "\n".join(blocks(f"docs/{page}", "python"))
    assert "examples/" not in code  # an installed copy has none
    (tmp_path / "page.py").write_text(code.replace('"runs/', f'"{tmp_path}/'))
    alone, split = (ranks({"mesh": {"a": n}}, script, tmp_path / "page.py")[0] for n in (1, 2))
    assert alone and split == pytest.approx(alone, rel=1e-3)


def test_the_manuals_links_lead_somewhere():
    for page in [ROOT / "README.md", *PAGES]:
        for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), (page, file)
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
            assert not anchor or anchor in [x.lower().replace(" ", "-") for x in headings]
