PYTHON ?= python3
BIN := .venv/bin
# Most tests wait on other processes, so more workers than cores pay off.
PYTEST := $(BIN)/pytest -n 4 --dist worksteal

.PHONY: run test test-all lint floors newest bench soak

run: .venv/has-postgres
	@$(BIN)/webcron init
	@exec $(BIN)/webcron serve --port $(or $(PORT),8000) --ping 5s

# EXAMPLES sets how long the random searches are. `make test-all` has 100.
test: .venv/has-test
	EXAMPLES=$(or $(EXAMPLES),25) $(PYTEST) -m 'not slow'

test-all: .venv/has-test .venv/has-test-all
	$(PYTEST) $(ARGS)

lint: .venv/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

floors newest:
	bash .ci/versions $@

bench: .venv/has-test .venv/has-bench
	$(BIN)/python -m tests.bench

soak: .venv/has-test .venv/has-test-all
	SOAK_SECONDS=150 SOAK_SEEDS='1 2 3' $(BIN)/pytest -n 3 -rP tests/soak
	EXAMPLES=150 $(BIN)/pytest -n 2 tests/core tests/tasks_file tests/dispatch/test_lane_simulation.py \
		tests/web/dashboard/test_fuzz.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/has-%: pyproject.toml requirements.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet -r requirements.txt -e '.[asgi,$*]'
	@touch $@
