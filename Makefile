PYTHON ?= python3
BIN := .venv/bin
# pip's output is shown only if it fails.
INSTALL = $(BIN)/python -m pip install -c constraints.txt >.venv/install.log 2>&1
FAILED = { tail -20 .venv/install.log; echo "The install failed. All of pip's output is in .venv/install.log."; exit 1; }
PACKAGES := storage budgets recovery collector exporters sidecar

.PHONY: demo test test-slow lint types bench

demo: .venv/.product
	@$(BIN)/killcord demo

test: .venv/.tools
	$(BIN)/pytest -m 'not slow' --numprocesses 3 --dist worksteal

test-slow: .venv/.tools
	$(BIN)/pytest -m slow --numprocesses 2 --dist loadfile

bench: .venv/.tools
	$(BIN)/python -m benchmarks.compare

lint: types
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

# mypy and import-linter cannot follow the folder mapping in pyproject.toml, so they read a copy laid out as installed.
types: .venv/.tools
	@tree=$$(mktemp -d) && trap 'rm -rf $$tree' EXIT && cp -r sdk $$tree/killcord && cp -r $(PACKAGES) $$tree/killcord && \
	cp -r dashboards examples $$tree && \
	cd $$tree && $(CURDIR)/$(BIN)/mypy --config-file $(CURDIR)/pyproject.toml --cache-dir $(CURDIR)/.mypy_cache \
		--explicit-package-bases killcord dashboards examples && \
	$(CURDIR)/$(BIN)/lint-imports --no-cache $(CURDIR)/pyproject.toml

.venv/.product: pyproject.toml constraints.txt
	@echo "Installing killcord into .venv. The first time, this takes about a minute."
	@test -d .venv || $(PYTHON) -m venv .venv
	@$(INSTALL) -e . || $(FAILED)
	@touch $@

.venv/.tools: .venv/.product
	@echo "Installing the test and lint tools into .venv. The first time, this takes a few minutes."
	@$(INSTALL) -e '.[fleet,test,lint]' || $(FAILED)
	@touch $@
