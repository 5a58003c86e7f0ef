PYTHON ?= python3
BIN := .venv/bin
# CUDA comes too where there is a card to use it.
EXTRAS ?= dev$(shell nvidia-smi -L >/dev/null 2>&1 && echo ,gpu)

.PHONY: train test lint install constraints

train: install
	$(BIN)/python -m trainer.main --strategy=mirrored $(ARGS)

test: install
	$(BIN)/python -m pytest --numprocesses=2 --dist=worksteal $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[$(EXTRAS)]'
	touch $@

# Pins every package anew, for all platforms and Python versions.
constraints: install
	$(BIN)/pip install --quiet uv
	$(BIN)/uv pip compile --quiet --universal --python-version 3.11 --all-extras --no-header \
		--no-annotate pyproject.toml --output-file constraints.txt
