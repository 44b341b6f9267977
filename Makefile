PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: conformance test lint benchmark

conformance: $(VENV)/.installed
	$(BIN)/nanproof conformance $(ARGS)

test: $(VENV)/.installed
	$(BIN)/pytest -n auto --dist worksteal $(ARGS)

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
