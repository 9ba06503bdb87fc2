# make demo | test | test-all | lint. Each sets up $(VENV) first, if it is missing or out of date.
# Another torch: make demo TORCH="torch==2.11.0"

PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
JOBS ?= 2
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest -n $(JOBS) --dist worksteal
# torchao lies apart: wherever transformers finds it, every import is slower and prints warnings.
TORCHAO_TESTS := PYTHONPATH=$(VENV)/apart $(PYTEST) -k torchao \
	tests/state/test_quantized_optimizers.py tests/integrations/test_quantized.py

.PHONY: demo test test-all lint

demo: $(VENV)/.installed
	$(BIN)/autopar demo

test: $(VENV)/.installed-dev
	$(PYTEST) $(ARGS)
	$(if $(ARGS),,$(TORCHAO_TESTS))

test-all: $(VENV)/.installed-dev
	$(PYTEST) -m "" $(ARGS)
	$(if $(ARGS),,$(TORCHAO_TESTS))

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# A torch that is already in the environment stays, unless TORCH is given.
$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(if $(filter file,$(origin TORCH)),$(BIN)/python -m pip show -q torch 2>/dev/null ||) $(BIN)/python -m pip install -q "$(TORCH)"
	$(BIN)/python -m pip install -q -e .
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(BIN)/python -m pip install -q -e ".[dev]"
	$(BIN)/python -m pip install -q --no-deps --upgrade --target $(VENV)/apart torchao
	touch $@
