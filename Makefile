PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: run test lint format docs plot soak fuzz conformance bench drill bench-bus bench-growth bench-policies

run: $(VENV)/.base  ## Serve examples/hello.py on http://127.0.0.1:8000
	$(BIN)/python examples/hello.py

test: $(VENV)/.dev  ## Four at a time, since most tests wait more than they compute
	$(BIN)/pytest --numprocesses 4 --dist worksteal $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/.dev
	$(BIN)/ruff format
	$(BIN)/ruff check --fix

docs: $(VENV)/.base  ## Write docs/settings.md anew
	$(BIN)/python docs/make_settings.py

plot: $(VENV)/.bench  ## Draw docs/performance.svg from the tables beside it
	$(BIN)/python -m benchmarks.plot

soak: $(VENV)/.dev  ## Twenty minutes of chaos under traffic
	cd tests && $(abspath $(BIN))/python -m soak $(ARGS)

fuzz: $(VENV)/.dev  ## The parsers' property tests, on many more and new inputs
	HYPOTHESIS_PROFILE=fuzz $(BIN)/pytest --timeout 0 tests/parsers $(ARGS)

conformance: $(VENV)/.dev $(VENV)/.conformance  ## aiohttp's own server tests, on our engine
	$(BIN)/python tests/conformance/run.py $(ARGS)

bench: $(VENV)/.bench  ## Needs wrk; Node is measured too if it is installed
	$(BIN)/python -m benchmarks $(ARGS)

drill: $(VENV)/.bench  ## What clients notice of reloads, here and on the peers
	$(BIN)/python -m benchmarks.drill $(ARGS)

bench-bus: $(VENV)/.bench  ## The bus and state; Node and Redis too if they are installed
	$(BIN)/python -m benchmarks.bus $(ARGS)

bench-growth: $(VENV)/.bench  ## Time and memory at ten times the usual sizes
	$(BIN)/python -m benchmarks.growth $(ARGS)

bench-policies: $(VENV)/.bench  ## How evenly load is spread; redraws docs/policies.svg
	$(BIN)/python -m benchmarks.policies $(ARGS)

$(VENV)/.base: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.dev $(VENV)/.conformance $(VENV)/.bench: $(VENV)/.%: $(VENV)/.base
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@
