PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test test-all lint bench

$(VENV)/.user: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -c constraints.txt -e . numpy
	touch $@

$(VENV)/.dev: $(VENV)/.user
	$(BIN)/pip install --quiet -c constraints.txt -e '.[dev]'
	touch $@

# The example is faulty, so it ends with status 1: that is the demo's success.
demo: $(VENV)/.user
	$(BIN)/gradsan run examples/forecaster.py; test $$? -eq 1

# The tests start hundreds of programs, each of which would otherwise compile gradsan afresh.
test: $(VENV)/.dev
	$(BIN)/python -m compileall -q src
	$(BIN)/pytest -q -n auto -m 'not slow'

test-all: test
	$(BIN)/pytest -q -n auto -m slow

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict src

# Fewer rounds than each script takes by itself, for a quicker and rougher picture.
bench: $(VENV)/.dev
	$(BIN)/python benchmarks/jobs.py --rounds 2
	$(BIN)/python benchmarks/overhead.py --rounds 3
	$(BIN)/python benchmarks/footprint.py
	$(BIN)/python benchmarks/fix_cost.py --rounds 1
	$(BIN)/python benchmarks/check_speed.py
	$(BIN)/python benchmarks/primitives.py --rounds 3
