# Every target does its own set-up, in .venv and build/. `make PYTHON=python3.12 ...` chooses the interpreter.

PYTHON ?= python3

export VIRTUAL_ENV := $(CURDIR)/.venv
export PATH := $(VIRTUAL_ENV)/bin:$(PATH)
BIN := .venv/bin

# uv installs torch in seconds. It is given the certificates and the index that pip would use.
INSTALL := $(BIN)/uv pip install --system-certs $(if $(PIP_INDEX_URL),--default-index "$$PIP_INDEX_URL")
SITE_PACKAGES = $(shell $(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("platlib"))')
CPP_FILES = $(shell find src python tests -name '*.h' -o -name '*.cpp' -o -name '*.cuh' -o -name '*.cu')

.PHONY: build quickstart test benchmark lint format configure-tests
.NOTPARALLEL:

build: build/.installed
	$(BIN)/cmake --build build --target _engine
	@$(BIN)/cmake --install build --prefix "$(SITE_PACKAGES)" > /dev/null

quickstart: build
	$(BIN)/burnish quickstart

test: .venv/.extra-test build configure-tests
	$(BIN)/cmake --build build
	$(BIN)/ctest --test-dir build --output-on-failure --no-tests=error
	$(BIN)/python -m pytest

benchmark: .venv/.extra-bench build
	$(BIN)/python -m benchmarks

lint: .venv/.extra-lint configure-tests
	clang-format --dry-run --Werror $(CPP_FILES)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/python tools/tidy.py

format: .venv/.extra-lint
	clang-format -i $(CPP_FILES)
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

# The tests are further targets in the engine's build folder, so turning them on rebuilds nothing.
configure-tests: build/.installed
	@grep -qx BURNISH_TESTS:BOOL=ON build/CMakeCache.txt || $(BIN)/cmake -B build -D BURNISH_TESTS=ON

$(BIN)/uv:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
	  { echo 'Burnish needs Python 3.11 or later. Name one, as in: make PYTHON=python3.12'; exit 2; }
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv

.venv/.dependencies: pyproject.toml | $(BIN)/uv
	$(INSTALL) --requirements pyproject.toml --group build
	@touch $@

.venv/.extra-%: .venv/.dependencies
	$(INSTALL) --requirements pyproject.toml --extra $*
	@touch $@

# Without isolation torch's headers keep their path, so build/ stays valid. pip shows the compiler's progress.
build/.installed: .venv/.dependencies
	$(BIN)/python -m pip install --verbose --no-deps --no-build-isolation --config-settings build-dir=build \
	  --editable .
	@touch $@
