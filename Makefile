# Every target sets up .venv first, so a fresh clone needs only Python 3.11 or later.
PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt
# The benchmark's peer lies apart, where fstep cannot import it. UNSLOTH=FOLDER names another copy, and UNSLOTH= none.
UNSLOTH ?= .venv/unsloth

.PHONY: install demo test test-full lint bench gpu

install: .venv/.installed

demo: .venv/.installed
	$(BIN)/python scripts/demo.py

test: lint
	$(BIN)/pytest -q -n 2 --dist loadgroup

test-full: lint
	$(PIP) -e '.[dev-full]'
	$(BIN)/pytest -q -n 2 --dist loadgroup -m ""

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.dev | $(UNSLOTH)
	$(BIN)/python scripts/bench/compare.py $(if $(UNSLOTH),--unsloth-folder $(UNSLOTH)) $(ARGS)
	$(if $(ARGS),,$(BIN)/python scripts/bench/lag.py)
	$(if $(ARGS),,$(BIN)/python scripts/bench/agent_calls.py)
	$(if $(ARGS),,$(BIN)/python scripts/bench/serving.py)

gpu: .venv/.dev
	$(BIN)/python scripts/gpu.py $(ARGS)

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "fstep needs Python 3.11 or later. Name one: make PYTHON=python3.12 ...")'
	$(PYTHON) -m venv .venv

.venv/unsloth: | $(BIN)/python
	$(PIP) --no-deps --target $@.partial --upgrade unsloth==2026.10.9 unsloth-zoo==2026.12.13
	@mv $@.partial $@

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing fstep into .venv. The first time, this takes a few minutes."
	$(PIP) -e .
	@touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing fstep and its test tools into .venv. The first time, this takes a few minutes."
	$(PIP) -e '.[dev]'
	@touch $@ .venv/.installed
