PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := pytest -q -n 2 --dist loadfile --no-loadscope-reorder
export MLFLOW_DISABLE_TELEMETRY := true

.PHONY: demo test-quick test test-system lint docs wheel-check compatibility validation bench

demo: $(VENV)/.product
	$(BIN)/triad-mlflow demo

test-quick: $(VENV)/.test
	$(BIN)/$(PYTEST) -m "not slow and not system"

test: $(VENV)/.test
	$(BIN)/$(PYTEST) -m "not system"

# Tests that run over REST, in a browser, on Spark, and in freshly installed environments.
test-system: $(VENV)/.test
	$(BIN)/$(PYTEST) -m system

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Build the manual and the API reference into site/. Any warning fails the build.
docs: $(VENV)/.docs
	$(BIN)/mkdocs build --strict

# Build a wheel, install it outside the checkout, and run the demo from it.
wheel-check: $(BIN)/uv
	set -e; uv=$(abspath $(BIN)/uv); work=$$(mktemp -d); trap 'rm -rf "$$work"' EXIT; \
	$$uv build -q --out-dir "$$work"; cd "$$work"; \
	$$uv venv -q --python $(abspath $(BIN)/python) env; $$uv pip install -q --python env *.whl; \
	env/bin/triad-mlflow demo

# Run the tests on another Python version, or on the oldest declared dependencies:
#   make compatibility PYTHON=python3.13
#   make compatibility RESOLUTION=lowest-direct
RESOLUTION ?= highest
compatibility: $(BIN)/uv
	$(BIN)/uv venv -q --clear --python $(PYTHON) .venv-other
	$(BIN)/uv pip install -q --python .venv-other --resolution $(RESOLUTION) -e . --group test
	.venv-other/bin/$(PYTEST)

validation: $(VENV)/.bench
	$(BIN)/python -m benchmarks.validation

bench: $(VENV)/.bench .bench/evidently
	$(BIN)/python -m benchmarks.speed $(ONLY)

# Evidently, with which the monitor is compared, needs an older pandas and a separate environment.
.bench/evidently: | $(BIN)/uv
	$(BIN)/uv venv -q --python $(BIN)/python $@
	$(BIN)/uv pip install -q --python $@ evidently 'pandas<3' pyarrow

$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q uv

$(VENV)/.product: pyproject.toml | $(BIN)/uv
	$(BIN)/uv pip install -q --python $(VENV) -e .
	touch $@

$(VENV)/.%: pyproject.toml | $(BIN)/uv
	$(BIN)/uv pip install -q --compile-bytecode --python $(VENV) -e . --group $*
	touch $@
