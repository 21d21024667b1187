PYTHON ?= python3
BIN := .venv/bin
PACKAGES := storage budgets recovery collector exporters sidecar

.PHONY: demo test lint types bench

demo: .venv/.product
	$(BIN)/killcord demo

test: .venv/.tools
	$(BIN)/pytest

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
	test -d .venv || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -c constraints.txt -e .
	touch $@

.venv/.tools: .venv/.product
	$(BIN)/python -m pip install --quiet -c constraints.txt -e '.[fleet,test,lint]'
	touch $@
