# Recipes use only shell builtins and Python, so that PATH needs nothing else.
PYTHON ?= python$(shell read -r version < .python-version; echo $$version)
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python --editable

# uv compiles nothing, and the tests start many processes, which would each compile all that they import.
unexport PYTHONDONTWRITEBYTECODE

# Two test workers already fill two cores, where thread pools and returning memory to the system only add overhead.
test test-fast: export OMP_NUM_THREADS = 1
test test-fast: export OPENBLAS_NUM_THREADS = 1
test test-fast: export POLARS_MAX_THREADS = 1
test test-fast: export _RJEM_MALLOC_CONF = dirty_decay_ms:10000,muzzy_decay_ms:10000

.PHONY: demo test test-fast lint programs

demo: .venv/base
	$(BIN)/molehill demo

test: programs lint
	$(BIN)/pytest --numprocesses auto --dist loadfile

test-fast: .venv/dev
	$(BIN)/pytest --numprocesses auto --dist loadfile -m "not (server or spark or browser or slow)"

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# OpenSearch, nginx, Java and Chromium, where they are not there yet.
programs: .venv/dev
	PYTHONPATH=tests $(BIN)/python -m support.prepare

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv

.venv/base: pyproject.toml | $(BIN)/uv
	$(INSTALL) .
	echo > $@

.venv/dev: pyproject.toml | $(BIN)/uv
	$(INSTALL) '.[dev,all]'
	echo > $@
	echo > .venv/base
