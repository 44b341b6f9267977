PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The newest Python that every framework has wheels for.
NEWEST_PYTHON ?= python3.14
NEWEST_VENV ?= .venv-newest
PYTEST = OMP_WAIT_POLICY=passive $(BIN)/pytest -n auto --dist worksteal --require-all $(ARGS)

# pip compiles nothing, so Python has to keep the bytecode of what it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: conformance test test-all test-newest install-newest lint docs benchmark

conformance: $(VENV)/.installed
	$(BIN)/nanproof conformance $(ARGS)

test: $(VENV)/.installed
	$(PYTEST)

test-all: $(VENV)/.installed
	$(PYTEST) -m ""

test-newest: BIN := $(NEWEST_VENV)/bin
test-newest: install-newest
	$(PYTEST)

# The same packages as requirements.txt, without their pins, upgraded at every run.
# Flax 0.12.12 cannot be imported beside JAX 0.12.2.
install-newest:
	$(NEWEST_PYTHON) -m venv $(NEWEST_VENV)
	sed -e 's/==[^;]*//' -e 's/^jax\(lib\)\{0,1\}$$/&!=0.12.2/' requirements.txt > $(NEWEST_VENV)/requirements.txt
	$(NEWEST_VENV)/bin/pip install --quiet --no-compile --upgrade \
		--requirement $(NEWEST_VENV)/requirements.txt --editable .

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: $(VENV)/.installed
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env --conf-dir docs . site

benchmark: $(VENV)/.installed
	$(BIN)/python -m benchmarks $(ARGS)

$(VENV)/.installed: pyproject.toml requirements.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --no-compile --requirement requirements.txt --editable .
	touch $@
