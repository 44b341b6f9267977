PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# pip compiles nothing, so Python has to keep the bytecode of what it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: conformance test lint benchmark

conformance: $(VENV)/.installed
	$(BIN)/nanproof conformance $(ARGS)

test: $(VENV)/.installed
	OMP_WAIT_POLICY=passive $(BIN)/pytest -n auto --dist worksteal $(ARGS)

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: $(VENV)/.installed
	$(BIN)/python -m benchmarks $(ARGS)

$(VENV)/.installed: pyproject.toml requirements.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --no-compile --requirement requirements.txt --editable .
	touch $@
