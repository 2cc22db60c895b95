# Everything installs into .venv. Pass PYTHON=... to choose the interpreter.
PYTHON ?= python3
BIN := .venv/bin
# CUDA 13 needs driver 580 and compute capability 7.5, and CUDA 12 driver 525. The oldest card decides.
CUDA := $(firstword $(sort $(shell nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>/dev/null \
	| LC_ALL=C awk -F, '$$1 + 0 >= 525 { print ($$1 + 0 >= 580 && $$2 + 0 >= 7.5 ? 13 : 12) }')))
GPU_EXTRA := $(if $(CUDA),cuda$(CUDA),compile)
ifeq ($(CUDA),)
export JAX_PLATFORMS ?= cpu
endif
# Most installed modules are never imported, so Python compiles each on first use and keeps the result.
export PIP_COMPILE := 0
unexport PYTHONDONTWRITEBYTECODE
CPP := $(shell find cpp tests -name '*.h' -o -name '*.cc')
PARALLEL := -n auto --maxprocesses 8 --dist worksteal

.PHONY: demo generate serve finetune test test-slow test-exhaustive test-install test-fusion test-soak bench docs docs-serve lint format

demo: .venv/installed
	$(BIN)/python -m examples.train_transformer $(ARGS)

generate serve finetune: .venv/installed
	$(BIN)/python -m examples.$@ $(ARGS)

test: MARKS := not slow
test-slow: MARKS := slow and not exhaustive
test-exhaustive: MARKS := exhaustive
test test-slow test-exhaustive: .venv/installed $(if $(CUDA),,.venv/xla-gpu)
	$(BIN)/python -m pytest $(PARALLEL) -m '$(MARKS) and not install and not soak' $(ARGS)

test-install: .venv/installed
	$(BIN)/python -m pytest -m install $(ARGS)

test-fusion: .venv-fusion/installed
	JAX_PLATFORMS=cpu .venv-fusion/bin/python -m pytest $(PARALLEL) -m 'not soak' tests/runtime/test_xla_programs.py $(ARGS)

# The search for leaks reads the whole GPU's memory, so it runs alone.
test-soak: .venv/installed
	$(BIN)/python -m pytest -m soak tests/runtime/test_soak.py::test_calls_from_threads_leak_nothing
	$(BIN)/python -m pytest -m soak tests/runtime/test_soak.py::test_random_problems -n auto --maxprocesses 16 --maxschedchunk 1 $(ARGS)
	$(BIN)/python -m pytest -m soak tests/runtime/test_xla_programs.py -n auto --maxprocesses 16 $(ARGS)

bench: .venv/installed
	$(BIN)/python -m bench $(ARGS)

docs: .venv/installed
	$(BIN)/mkdocs build

docs-serve: .venv/installed
	$(BIN)/mkdocs serve

lint: jax_fmha/_extension.pyi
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

# Only mypy reads it.
jax_fmha/_extension.pyi: .venv/installed
	$(BIN)/python -m nanobind.stubgen --quiet --module jax_fmha._extension --output-file $@

# Without a GPU, the tests still need XLA's GPU compiler. JAX names the release that fits it.
.venv/xla-gpu: | .venv/installed
	$(BIN)/python -m pip install --quiet 'jax[cuda13-local]' 'nvidia-cuda-nvcc>=13'
	touch $@

# Python 3.11 gets no JAX that folds slices into custom calls. This release does, and clones calls too.
.venv-fusion/installed: pyproject.toml CMakeLists.txt $(filter cpp/%,$(CPP))
	PYENV_VERSION=3.12 python3.12 -m venv .venv-fusion
	.venv-fusion/bin/python -m pip install --quiet --editable '.[compile]' 'jax[cuda13-local]==0.11.2' \
		'nvidia-cuda-nvcc>=13' flatbuffers pytest pytest-xdist
	touch $@
