# Everything installs into .venv. Pass PYTHON=... to choose the interpreter.
PYTHON ?= python3
BIN := .venv/bin
# The driver decides which CUDA release can run; without one, no CUDA extra is needed.
CUDA := $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA Version: *\([0-9]*\).*/\1/p')
GPU_EXTRA := $(if $(CUDA),$(if $(filter 12,$(CUDA)),cuda12,cuda13),compile)
CPP := $(shell find cpp tests -name '*.h' -o -name '*.cc')

.PHONY: demo test test-install bench lint format

demo: .venv/installed
	$(BIN)/python -m examples.train_transformer $(ARGS)

test: .venv/installed
	$(BIN)/python -m pytest -n auto --maxprocesses 8 --dist worksteal $(ARGS)

test-install: .venv/installed
	$(BIN)/python -m pytest -m install

bench: .venv/installed
	$(BIN)/python -m bench $(ARGS)

lint: .venv/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/clang-format --dry-run --Werror $(CPP)
	$(BIN)/mypy

format: .venv/installed
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(CPP)

# Python files are used in place; a change to the C++ installs again.
.venv/installed: pyproject.toml CMakeLists.txt $(filter cpp/%,$(CPP))
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable '.[dev,$(GPU_EXTRA)]'
	touch $@
