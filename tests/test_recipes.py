"""The files under recipes/ load, match their page, and fit."""

import pytest

import fn_parallel as fp
from benchmarks import recipes

NAMES = recipes.names()
PAGE = (recipes.ROOT / "docs/recipes.md").read_text().splitlines()
ROWS = [line for line in PAGE if line.startswith("| [")]


def shown_peak(name):
    (row,) = (x for x in ROWS if x.startswith(recipes.settings(name)))
    return float(row.removeprefix(recipes.settings(name)).split("|")[0])


def test_every_file_is_a_recipe_or_the_spec_of_one():
    used = {file(name) for name in NAMES for file in (recipes.file_of, recipes.spec_of)}
    assert used == set(recipes.ROOT.glob("recipes/*/*"))
    assert len(ROWS) == len(NAMES) == len({recipes.run_of(name).out for name in NAMES})


@pytest.mark.parametrize("name", NAMES)
def test_a_recipe_is_what_its_name_and_its_row_say(name):
    run, spec = recipes.run_of(name), fp.Spec.load(recipes.spec_of(name))
    assert spec.min_ranks == recipes.gpus_of(name)
    assert (run.lora is not None) == name.endswith("-lora")
    assert run.data.seq_len == 4096
    assert shown_peak(name) <= recipes.LIMIT


def test_a_small_recipe_is_planned_to_fit_as_the_page_says():
    (peak,) = recipes.peaks("qwen3-0.6b/1-gpu")
    assert peak <= recipes.LIMIT
    assert peak == pytest.approx(shown_peak("qwen3-0.6b/1-gpu"), rel=0.05)
