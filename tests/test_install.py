"""The package works once installed, away from the checkout and beside a user's own `models/`."""

import shutil
import subprocess

import pytest

from tests.commands import ON_CPU, ROOT, metrics, python

pytestmark = pytest.mark.slow
PIP = "-m", "pip", "--quiet"


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_trains(tmp_path, source):
    copy, site, work = tmp_path / "copy", tmp_path / "site", tmp_path / "work"
    for name in ("fn_parallel", "models", "optim"):
        shutil.copytree(ROOT / name, copy / name, True, shutil.ignore_patterns("__pycache__"))
    for name in ("models", "optim") if source == "wheel" else ():  # as a ZIP download has links
        (copy / "fn_parallel" / name).unlink()
        (copy / "fn_parallel" / name).write_text(f"../{name}")
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, copy)
    if source == "wheel":
        python(*PIP, "wheel", "--no-deps", "--wheel-dir", tmp_path, copy)
        (package,) = tmp_path.glob("*.whl")
    else:
        git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for command in ("init", "add .", "commit --no-gpg-sign -m copy"):
            subprocess.run([*git, *command.split()], cwd=copy, check=True, capture_output=True)
        package = f"git+{copy.as_uri()}"
    python(*PIP, "install", "--no-deps", "--target", site, package)
    shutil.rmtree(copy)
    assert not (site / "models").exists()
    for folder, to in ("fn_parallel", ""), ("models", "fn_parallel"), ("optim", "fn_parallel"):
        files = [file.relative_to(ROOT) for file in (ROOT / folder).rglob("*.py")]
        assert files and not [file for file in files if not (site / to / file).exists()]

    for name in ("models", "optim"):
        (work / name).mkdir(parents=True)
        (work / name / "__init__.py").write_text("raise ImportError('the user\\'s own')")
    options = {"cwd": work, "env": ON_CPU | {"PYTHONPATH": f"{work}:{site}"}}
    where = python("-c", "import fn_parallel.models as m; print(m.__file__)", **options).stdout
    assert where.startswith(str(site))
    spec = ROOT / "examples/specs/tensor_parallel.yaml"
    python(site / "bin" / "fn-parallel", "train", "--spec", spec, "steps=2", **options)
    assert len(metrics(work / "runs" / "demo")) == 2
