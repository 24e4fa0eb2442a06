# Every target does its own set-up, in .venv and build/. `make PYTHON=python3.12 ...` chooses the interpreter, and
# `make TORCH=2.11 ...` the release of torch. A new .venv gets the newest torch, and an existing one keeps its own.

PYTHON ?= python3

INSTALLED_TORCH := $(shell ls .venv/lib/*/site-packages 2> /dev/null | sed -nE 's/^torch-([0-9]+\.[0-9]+).*-info$$/\1/p')
BUILT_TORCH := $(shell sed -nE 's/.*"torch": "([0-9.]+)".*/\1/p' build/built_for.json 2> /dev/null)
TORCH := $(INSTALLED_TORCH)
ifneq ($(TORCH),$(shell echo '$(TORCH)' | grep -Ex '[0-9]+\.[0-9]+'))
  $(error TORCH is '$(TORCH)', but must be a release such as 2.11)
endif
TORCH_CHANGES := $(filter-out $(TORCH),$(INSTALLED_TORCH) $(BUILT_TORCH))

export VIRTUAL_ENV := $(CURDIR)/.venv
export PATH := $(VIRTUAL_ENV)/bin:$(PATH)
BIN := .venv/bin
# uv leaves packages to be compiled at first import, and transformers takes seconds each time that is not kept.
unexport PYTHONDONTWRITEBYTECODE

# uv installs torch in seconds. It is given the certificates and the index that pip would use.
INSTALL := $(BIN)/uv pip install --system-certs $(if $(PIP_INDEX_URL),--default-index "$$PIP_INDEX_URL")
SITE_PACKAGES = $(shell $(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("platlib"))')
CPP_FILES = $(shell find src python tests examples -name '*.h' -o -name '*.cpp' -o -name '*.cuh' -o -name '*.cu')

.PHONY: build wheel quickstart test test-quick benchmark sanitize sanitize-threads fuzz fuzz-slots lint format \
  options configure-tests rocksdb
.NOTPARALLEL:

build: build/.installed
	$(BIN)/cmake --build build --target _engine _sparse
	@$(BIN)/cmake --install build --prefix "$(SITE_PACKAGES)" > /dev/null

# auditwheel copies RocksDB and its compression libraries into the wheel. The excluded libraries come with torch.
WHEEL_FOLDER = dist/torch-$$($(BIN)/python -c 'import json; print(json.load(open("build/built_for.json"))["torch"])')
FROM_TORCH = 'libtorch*' 'libc10*' 'libcudart*' 'libgomp*'

wheel: rocksdb build
	@! grep -E '"(cuda|rocksdb)": ""' build/built_for.json || \
	  { echo 'A wheel needs the CUDA kernels and RocksDB, and this build lacks the above.'; exit 2; }
	$(INSTALL) --group wheel
	rm -rf build/wheel build/.installed
	$(BIN)/python -m pip wheel --no-deps --no-build-isolation --config-settings build-dir=build --wheel-dir build/wheel .
	$(BIN)/auditwheel repair $(addprefix --exclude ,$(FROM_TORCH)) --wheel-dir $(WHEEL_FOLDER) build/wheel/*.whl

quickstart: build
	$(BIN)/burnish quickstart

# Two tests run at once, so a thread that waits must not spin.
SHARING_CORES = OMP_WAIT_POLICY=passive

test: rocksdb .venv/.extra-test build configure-tests
	$(BIN)/cmake --build build
	$(SHARING_CORES) $(BIN)/ctest --test-dir build --parallel 2 --output-on-failure --no-tests=error
	$(SHARING_CORES) $(BIN)/python -m pytest --numprocesses 2 --dist loadfile

# A few tests of each layer, listed in tests/python/quick.txt. It compiles nothing beyond `make build`.
test-quick: .venv/.extra-test build
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --quick --numprocesses 2 --dist loadfile

sanitize: .venv/.dependencies
	$(BIN)/cmake -B build/sanitize -G Ninja -D CMAKE_BUILD_TYPE=Release -D BURNISH_TESTS=ON -D BURNISH_SANITIZE=ON \
	  -D BURNISH_CUDA=OFF -D Python_EXECUTABLE="$(VIRTUAL_ENV)/bin/python"
	$(BIN)/cmake --build build/sanitize --parallel $$(nproc)
	$(BIN)/ctest --test-dir build/sanitize --output-on-failure --no-tests=error

# The tables' threads. LibTorch, RocksDB and OpenMP are not instrumented, so their own are left out.
SANITIZER ?= thread
THREADED = tests/cpp/sparse/prefetch_test.cpp \
  $(wildcard $(addprefix src/burnish/sparse/,*.cpp clicks/*.cpp store/*.cpp store/rocksdb/*.cpp cuda/no_device/*.cpp))
WITH_TORCH = -I src -isystem "$(SITE_PACKAGES)/torch/include" -isystem "$(SITE_PACKAGES)/nlohmann_json/include" \
  -L "$(SITE_PACKAGES)/torch/lib" -Wl,-rpath,"$(SITE_PACKAGES)/torch/lib"

sanitize-threads: rocksdb build
	printf '#include "%s"\n' $(THREADED) | $(CXX) -std=c++20 -Og -g1 -fsanitize=$(SANITIZER) $(WITH_TORCH) -x c++ - \
	  -o build/threads -L build/src/burnish -Wl,-rpath,build/src/burnish -lburnish -ltorch_cpu -lc10 -lrocksdb \
	  -lgtest_main -lgtest
	OMP_NUM_THREADS=1 TSAN_OPTIONS=ignore_noninstrumented_modules=1 build/threads

# These need clang and its libFuzzer.
FUZZ_SECONDS ?= 600
FUZZED = tests/cpp/fuzz/parsers.cpp $(addprefix src/burnish/,core/checkpoint.cpp core/file.cpp core/format.cpp \
  core/json.cpp core/safetensors.cpp model/config.cpp model/rope.cpp) $(wildcard src/burnish/model/families/*.cpp)

fuzz: .venv/.dependencies
	mkdir -p build/fuzz/corpus
	printf '#include "%s"\n' $(FUZZED) | clang++ -std=c++20 -O1 -g1 -fsanitize=fuzzer,address,undefined \
	  -fno-sanitize-recover=all -I src -isystem "$(SITE_PACKAGES)/torch/include" \
	  -isystem "$(SITE_PACKAGES)/nlohmann_json/include" -x c++ - -o build/fuzz/parsers \
	  -L "$(SITE_PACKAGES)/torch/lib" -Wl,-rpath,"$(SITE_PACKAGES)/torch/lib" -ltorch_cpu -lc10
	build/fuzz/parsers -max_total_time=$(FUZZ_SECONDS) -artifact_prefix=build/fuzz/ build/fuzz/corpus \
	  tests/cpp/fuzz/seeds

FUZZED_SLOTS = tests/cpp/sparse/fuzz/slots.cpp \
  $(addprefix src/burnish/,core/format.cpp sparse/clicks/examples.cpp sparse/clicks/text.cpp)

fuzz-slots: .venv/.dependencies
	mkdir -p build/fuzz/slot-corpus
	printf '#include "%s"\n' $(FUZZED_SLOTS) | clang++ -std=c++20 -O1 -g1 -fsanitize=fuzzer,address,undefined \
	  -fno-sanitize-recover=all $(WITH_TORCH) -x c++ - -o build/fuzz/slots
	build/fuzz/slots -max_total_time=$(FUZZ_SECONDS) -artifact_prefix=build/fuzz/ build/fuzz/slot-corpus \
	  tests/cpp/sparse/fuzz/seeds

benchmark: .venv/.extra-bench build
	$(BIN)/python -m benchmarks

lint: .venv/.extra-lint .venv/.extra-test .venv/.extra-bench configure-tests
	@clang-format --dry-run --Werror $(CPP_FILES)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/python tools/tidy.py

format: .venv/.extra-lint
	@clang-format -i $(CPP_FILES)
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

# A folder to run on a GPU host with Python 3.12 and torch 2.11: see docs/gpu.md. It shares the engine's objects
# if .venv has that torch, and otherwise has an environment and a build folder of its own.
KIT_PYTHON ?= python3.12
KIT_VENV = $(if $(filter 2.11,$(TORCH)),.venv,build/torch-2.11/venv)
KIT_BUILD = $(if $(filter 2.11,$(TORCH)),build,build/torch-2.11/build)
# PYENV_VERSION lets pyenv's shim find a 3.12 that is installed but not selected.
KIT_HEADERS = $(shell PYENV_VERSION=3.12 $(KIT_PYTHON) -c 'import sysconfig; print(sysconfig.get_path("include"))')

.PHONY: device-kit
device-kit: export PATH := $(CURDIR)/$(KIT_VENV)/bin:$(PATH)
device-kit: rocksdb $(if $(filter 2.11,$(TORCH)),build/.installed,build/torch-2.11/venv/.dependencies)
	@grep -qsE 'define PY_MINOR_VERSION\s+12' "$(KIT_HEADERS)/patchlevel.h" || \
	  { echo 'The kit needs Python 3.12 and its headers. Name it, as in: make device-kit KIT_PYTHON=PATH'; exit 2; }
	cmake -B $(KIT_BUILD) -G Ninja -D CMAKE_BUILD_TYPE=Release -D BURNISH_TESTS=ON \
	  -D Python_EXECUTABLE="$(CURDIR)/$(KIT_VENV)/bin/python" -D BURNISH_KIT_PYTHON_INCLUDE="$(KIT_HEADERS)"
	cmake --build $(KIT_BUILD) --target device_kit
	$(BIN)/python tools/device_kit/assemble.py $(KIT_BUILD)

build/torch-2.11/venv/.dependencies: pyproject.toml | $(BIN)/uv
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python $(@D)
	$(BIN)/python tools/requirements.py > $@.txt
	$(INSTALL) --python $(@D)/bin/python --requirements $@.txt --group build 'torch==2.11.*'
	@touch $@
# Everything that is generated from the options in python/burnish/configs. The engine is rebuilt with its new structs.
options: build/.installed
	$(BIN)/python -m tools.option_structs
	$(MAKE) .venv/.extra-test build
	$(BIN)/python -m burnish.configs.reference > docs/options.md
	$(BIN)/python -m tools.moving

# For the tables' disk tier. Without it, the rest is built and its tests are skipped.
AS_ROOT = $(if $(filter 0,$(shell id -u)),,sudo --non-interactive)

rocksdb:
	@echo '#include <rocksdb/version.h>' | $(CXX) -E -x c++ - > /dev/null 2>&1 || \
	  { $(AS_ROOT) apt-get update && $(AS_ROOT) apt-get install --yes --no-install-recommends librocksdb-dev; } || \
	  echo 'Going on without the disk tier. For it, run: sudo apt-get install librocksdb-dev'

# The tests are further targets in the engine's build folder, so turning them on rebuilds nothing.
configure-tests: build/.installed
	@grep -qx BURNISH_TESTS:BOOL=ON build/CMakeCache.txt || $(BIN)/cmake -B build -D BURNISH_TESTS=ON

$(BIN)/uv:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
	  { echo 'Burnish needs Python 3.11 or later. Name one, as in: make PYTHON=python3.12'; exit 2; }
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv

.venv/.dependencies: pyproject.toml tools/requirements.py | $(BIN)/uv
	$(BIN)/python tools/requirements.py > $@.txt
	$(INSTALL) --requirements $@.txt --group build $(if $(TORCH),'torch==$(TORCH).*')
ifneq ($(TORCH_CHANGES),)
# Ninja goes by modification times, and the new torch's headers may be older than the objects.
	rm -rf build
	$(BIN)/uv pip uninstall --quiet fbgemm-gpu-cpu
endif
	@touch $@

ifneq ($(TORCH_CHANGES),)
.PHONY: .venv/.dependencies
endif

.venv/.extra-%: .venv/.dependencies
	$(BIN)/python tools/requirements.py $* > $@.txt
	$(INSTALL) --requirements $@.txt
	@touch $@

# Without isolation torch's headers keep their path, so build/ stays valid. pip shows the compiler's progress.
build/.installed: .venv/.dependencies
	$(BIN)/python -m pip install --verbose --no-deps --no-build-isolation --config-settings build-dir=build \
	  --editable .
	@touch $@
