"""The manual's code runs, and imports go one way."""

import ast
import inspect
import re
from functools import cache
from graphlib import TopologicalSorter

import pytest

import fn_parallel as fp
from fn_parallel import models, optim, tools
from fn_parallel.train import run_file
from tests.commands import ROOT, in_process
from tests.test_examples import script

# Each folder may import those on the lines above its own.
ORDER = [
    {"_torch"},
    {"core"},
    {"engine", "ops", "storage"},
    {"data", "launch"},
    {"models", "optim"},
    {"train"},
    {"tools"},
    {"cli"},
]
ALLOWED = {
    name: set().union(*ORDER[:i]) for i, names in enumerate(ORDER) for name in sorted(names) if i
}
PAGES = sorted((ROOT / "docs").glob("*.md"))


def blocks(page, language):
    return re.findall(f"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@cache
def imports():
    """The modules that each module uses. A name that a package hands on counts for its own."""
    tops = {"fn_parallel": "fn_parallel", "models": "fn_parallel.models"}
    files = {
        ".".join([name, *file.relative_to(ROOT / top).with_suffix("").parts]): file
        for top, name in (tops | {"optim": "fn_parallel.optim"}).items()
        for file in (ROOT / top).rglob("*.py")
    }
    trees = {name.removesuffix(".__init__"): ast.parse(x.read_text()) for name, x in files.items()}

    def home(module, name):
        if f"{module}.{name}" in trees:
            return f"{module}.{name}"
        handed_on = (x for x in trees[module].body if isinstance(x, ast.ImportFrom))
        source = next((x.module for x in handed_on if name in [y.name for y in x.names]), None)
        return home(source, name) if source in trees and f"{module}.__init__" in files else module

    def used(node):
        if isinstance(node, ast.ImportFrom) and node.module in trees:
            return [home(node.module, x.name) for x in node.names]
        if isinstance(node, ast.Import):
            return [x.name for x in node.names if x.name in trees and x.asname != "fp"]
        is_public = isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "fp"
        return [home("fn_parallel", node.attr)] if is_public and node.attr in fp.__all__ else []

    return {name: {y for x in ast.walk(tree) for y in used(x)} for name, tree in trees.items()}


@pytest.mark.parametrize("folder", ALLOWED)
def test_imports_go_one_way(folder):
    own = [used for name, used in imports().items() if name.split(".")[1:2] == [folder]]
    found = {name.split(".")[1] for used in own for name in used}
    assert found and found - {folder} <= ALLOWED[folder]


def test_no_import_goes_round_in_a_cycle():
    assert "fn_parallel.core.mesh" in imports()["fn_parallel.models.model"]
    assert set(TopologicalSorter(imports()).static_order()) == set(imports())


def test_the_manual_lists_every_public_name():
    manual = (ROOT / "docs/step.md").read_text()
    modules = fp, fp.data, fp.ops, models, models.layers, optim, tools
    names = {name for module in modules for name in module.__all__} - {"data", "ops", "layers"}
    assert not {name for name in names if f"`{name}`" not in manual}
    public = [getattr(module, name) for module in modules for name in module.__all__]
    for each in public:  # in the source, since a class inherits a docstring or is given one
        node = ast.parse(inspect.getsource(each))
        assert ast.get_docstring(node if inspect.ismodule(each) else node.body[0]), each


def test_the_manuals_files_load_and_show_the_defaults(tmp_path):
    (tmp_path / "spec.yaml").write_text(blocks("docs/spec.md", "yaml")[0])
    assert fp.Spec.load(tmp_path / "spec.yaml").min_ranks == 16
    (tmp_path / "run.yaml").write_text(blocks("docs/run.md", "yaml")[0])
    shown = run_file.read(tmp_path / "run.yaml", [])
    assert shown == run_file.read(
        None, [f"model={shown.model}", "data.path=corpus.txt", "steps=1000"]
    )


def test_the_help_lists_every_key_as_the_manual_does(capsys):
    assert in_process("train", "--help") == 0
    shown, (block,) = capsys.readouterr().out, blocks("docs/run.md", "yaml")
    assert all(line in shown for line in block.splitlines())
    keys = run_file.by_key(run_file.read(None, ["model=any"], needs_data=False))
    assert not [key for key in keys if not re.search(rf"\b{key.split('.')[-1]}[:`]", shown)]


@pytest.mark.parametrize(
    "page", ["README.md", "docs/migrating.md", "docs/models.md", "docs/data.md"]
)
def test_the_manuals_other_files_load(tmp_path, page):
    (text,) = blocks(page, "yaml")
    (tmp_path / "file.yaml").write_text(text)
    if "mesh" in text:
        assert fp.Spec.load(tmp_path / "file.yaml").min_ranks > 1
    else:
        shown = run_file.read(tmp_path / "file.yaml", ["model=any"], needs_data=False)
        assert shown.lora == run_file.Lora() or len(shown.data.path) == 2


@pytest.mark.parametrize("page", [p.name for p in PAGES if "```python" in p.read_text()])
@pytest.mark.slow
def test_the_manuals_code_prints_the_same_on_two_ranks(ranks, tmp_path, page):
    code = "\n".join(blocks(f"docs/{page}", "python"))
    assert "examples/" not in code  # an installed copy has none
    (tmp_path / "page.py").write_text(code.replace('"runs/', f'"{tmp_path}/'))
    alone, split = (ranks({"mesh": {"a": n}}, script, tmp_path / "page.py")[0] for n in (1, 2))
    assert alone and split == pytest.approx(alone, rel=1e-3)


def test_the_manuals_links_lead_somewhere():
    for page in [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")]:
        for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), (page, file)
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
            assert not anchor or anchor in [x.lower().replace(" ", "-") for x in headings]
