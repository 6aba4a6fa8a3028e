PYTHON ?= python3
BIN = .venv/bin

.PHONY: quickstart test lint setup

quickstart: .venv/installed
	$(BIN)/cfg-policy train quickstart

test: .venv/installed-dev
	$(BIN)/pytest -n 2 --dist loadgroup

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

setup: .venv/installed-dev

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --upgrade "pip>=25.1"
	$(BIN)/python -m pip install --constraint constraints.txt --editable .
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/python -m pip install --constraint constraints.txt --editable ".[metaworld,pretrained,pusht]" --group dev
	touch $@
