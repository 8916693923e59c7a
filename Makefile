# The interpreter of the version in .python-version. Override it with `make PYTHON=...`.
PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin

.PHONY: demo test lint

demo: .venv/.installed
	$(BIN)/acc3d infer data/examples/toy.png --model mini --out outputs

test: .venv/.installed
	OMP_NUM_THREADS=1 $(BIN)/pytest -q --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder

lint: .venv/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

.venv/.installed: pyproject.toml constraints.txt .python-version
	@$(PYTHON) -c '' || { echo "acc3d needs $(PYTHON): install it, or run make PYTHON=/path/to/python" >&2; exit 1; }
	$(BIN)/python -V 2>/dev/null | grep -qxF "$$($(PYTHON) -V)" || $(PYTHON) -m venv --clear .venv
	$(BIN)/pip install --only-binary :all: --constraint constraints.txt --editable ".[dev]"
	touch $@
