PYTHON ?= python3
BIN := .venv/bin
UV_COMPILE := $(BIN)/uv pip compile pyproject.toml --quiet --universal --python-version 3.11 --no-header --no-annotate

.PHONY: run test lint chaos cluster benchmark stubs lock

run: .venv/installed
	@command -v coterie >/dev/null || echo 'For the `coterie` command in another terminal: . $(CURDIR)/$(BIN)/activate'
	@exec $(BIN)/coterie up $(ARGS)

test: .venv/installed-dev
	$(BIN)/python -m scripts.servers
	$(BIN)/pytest $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/buf lint
	$(BIN)/buf format --diff --exit-code
	$(BIN)/python scripts/stubs.py --check

chaos: .venv/installed-dev
	$(BIN)/python -m scripts.servers
	$(BIN)/python -m tests.chaos --long $(ARGS)

cluster: .venv/installed
	$(BIN)/python -m scripts.servers
	@exec $(BIN)/python -m scripts.cluster $(ARGS)

benchmark: .venv/installed-dev
	$(BIN)/python -m benchmarks.turns $(ARGS)

stubs: .venv/installed-dev
	$(BIN)/python scripts/stubs.py

lock: .venv/installed-dev
	$(UV_COMPILE) $(ARGS) -o requirements.lock
	$(UV_COMPILE) $(ARGS) --extra dev -c requirements.lock -o requirements-dev.lock

.venv/installed: requirements.lock pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Coterie needs Python 3.11 or later: make PYTHON=...")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-deps -r requirements.lock -e .
	$(BIN)/python -m compileall -q src services
	@touch $@

.venv/installed-dev: requirements-dev.lock .venv/installed
	$(BIN)/pip install --quiet --no-deps -r requirements-dev.lock
	@touch $@
