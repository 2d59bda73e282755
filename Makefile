PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
READY := $(VENV)/.installed

.PHONY: install demo test test-quick test-gpu lint docs plain-install

install: $(READY)

$(READY): pyproject.toml
	$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("fn-parallel needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet torch==2.13.0
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@

# On CPU ranks, so that it runs the same on a machine with fewer than 4 GPUs. Its out is
# the first of runs/demo, runs/demo-2 and so on that is free.
demo: $(READY)
	out=runs/demo; n=1; while [ -e $$out ]; do n=$$((n + 1)); out=runs/demo-$$n; done; \
	CUDA_VISIBLE_DEVICES= $(BIN)/fn-parallel train --spec examples/specs/expert_parallel.yaml out=$$out

# One thread a process: the tests have more processes than a small machine has cores.
test: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --dist worksteal

test-quick: $(READY)
	HF_HUB_OFFLINE=1 OMP_NUM_THREADS=1 $(BIN)/python -m pytest -m 'not slow and not hub' -n 2 --dist worksteal

# The tests that take another path on a GPU. It uses the Python and the torch that you have.
test-gpu:
	$(PYTHON) -c 'import sys, torch; torch.cuda.is_available() or sys.exit("torch sees no GPU")'
	OMP_NUM_THREADS=1 $(PYTHON) -m pytest -m gpu -n 6 --dist worksteal

# What a user gets from `pip install .`, with none of the pins above.
plain-install:
	PYTHON=$(PYTHON) .ci/plain-install

# The manual and the API reference, as a site. Any warning, such as of a broken link, fails it.
docs: $(READY)
	$(BIN)/sphinx-build --quiet --fresh-env --fail-on-warning --conf-dir docs . site

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p fn_parallel
	$(BIN)/mypy benchmarks examples
