PYTHON ?= python3
# onnxruntime, a peer in the benchmarks, has no build for Python 3.15.
BENCH_PYTHON ?= python3.14
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint bench run-bench generate site check-install

demo: $(VENV)/base
	$(BIN)/python examples/demo.py

# The tests start hundreds of interpreters, which need the bytecode cache, and use every core.
test: $(VENV)/test
	PYTHONDONTWRITEBYTECODE= OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist loadgroup

lint: $(VENV)/test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

bench:
	$(MAKE) run-bench PYTHON=$(BENCH_PYTHON) VENV=$(VENV)-bench

run-bench: $(VENV)/bench
	$(BIN)/python benchmarks/run.py $(SUITES)

generate: $(VENV)/base
	$(BIN)/python tools/generate_ops.py

site: $(VENV)/docs
	$(BIN)/python tools/build_site.py

check-install:
	PYTHON=$(PYTHON) sh tools/check_install.sh

# Stamp files: each one records a completed installation step.
$(VENV)/base: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet 'pip>=25.1'
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/test $(VENV)/bench $(VENV)/docs: $(VENV)/base
	$(BIN)/python -m pip install --quiet --group $(@F) --editable . --editable examples/opencl
	touch $@
