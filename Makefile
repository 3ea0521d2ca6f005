PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test lint schemas

install: .venv/.installed

demo: .venv/.installed
	@$(BIN)/rerankq demo

# Two processes, since many tests wait for Kafka. Idle threads must then sleep, not spin.
test: .venv/.dev-installed
	OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses=3 --dist=loadfile

lint: .venv/.dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

schemas: .venv/.installed
	$(BIN)/python -m rerankq.schemas schemas

.venv/pyvenv.cfg:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | .venv/pyvenv.cfg
	@echo "Installing rerankq into .venv; torch makes the first time take a few minutes"
	$(BIN)/python -m pip install --quiet --editable .
	@touch $@

.venv/.dev-installed: pyproject.toml | .venv/pyvenv.cfg
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	@touch $@ .venv/.installed
