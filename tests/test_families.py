"""Each family's configs and files mean here what they mean to transformers."""

import oracle
import pytest
from test_gradients import SPECS, check

NEW = ["gpt2", "mistral", "qwen2", "deepseek", "deepseek_v2", "deepseek_v3"]


@pytest.mark.parametrize("family", NEW)
@pytest.mark.parametrize("spec", ["1-single", "4-tensor-on-both", "4-experts-zero1"])
def test_gradients_match_transformers(ranks, reference, spec, family):
    check(ranks, SPECS[spec], reference(family), oracle.rows(5, packed=True), micro_batches=2)
