PYTHON ?= python3
BIN := .venv/bin
# One more than the cores, since many tests wait.
TEST_PROCESSES ?= $(shell n=$$(nproc); echo $$((n < 8 ? n + 1 : 8)))

# The tests start hundreds of processes, which should not each compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo demo-optee test test-slow test-optee lint

demo: .venv/installed
	$(BIN)/grt demo

demo-optee: .venv/installed
	$(BIN)/grt platform build optee
	$(BIN)/grt demo --platform optee

test: lint
	$(BIN)/pytest -n $(TEST_PROCESSES) --dist loadfile --no-loadscope-reorder -m 'not slow and not optee'

test-slow: .venv/installed-dev
	$(BIN)/pytest -n $(TEST_PROCESSES) -m slow

test-optee: .venv/installed-dev
	$(BIN)/pytest -n 2 --dist loadfile -m optee tests/grt/optee

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e .
	touch $@

# Most of these files are never imported, so compiling them all would take longer than it saves.
.venv/installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q --no-compile -e '.[dev]'
	touch $@ .venv/installed
