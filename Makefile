PYTHON ?= python3
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
VENV := .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check
CORE_SOURCES := $(shell find $(addprefix csrc/,hdf5 io codec checkpoint resolve python include) -type f)
NATIVE_SOURCES = $(shell find $(wildcard csrc examples/cpp tests/native) -name '*.[ch]' -o -name '*.[ch]pp')
# As system headers, so that their warnings are not ours.
PYBIND_INCLUDES = $(patsubst -I%,-isystem %,$(shell $(BIN)/python -m pybind11 --includes))
DEVICE_TESTS = $(shell grep -rlE --include='test_*.py' --exclude-dir=native \
  '[( ](accelerator|cuda)(, [a-z_]+)*\):' tests)
WARNINGS := -Wall -Wextra -Wpedantic -Wshadow
export PORTACKPT_BUILD_JOBS := $(JOBS)
export CMAKE_BUILD_PARALLEL_LEVEL := $(JOBS)
MAKEFLAGS += --no-print-directory

.PHONY: gpu-check build bytecode test test-slow demo bench docs lint lint-python lint-native
.PHONY: vectors test-sanitizers test-asan test-tsan fuzz-short fuzz asan tsan
.PHONY: native test-core test-cpp test-libtorch test-julia test-install release-check

$(VENV)/.made: requirements-demo.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(INSTALL) -r requirements-demo.txt
	touch $@

$(VENV)/.built: $(VENV)/.made $(CORE_SOURCES) setup.py cmake/flags.cmake pyproject.toml
	$(INSTALL) --no-build-isolation --editable .
	touch $@

$(VENV)/.dependencies: requirements-dev.txt | $(VENV)/.built
	$(INSTALL) -r requirements-dev.txt
	touch $@

build: $(VENV)/.dependencies $(VENV)/.built

# Tests start hundreds of processes. Where Python may not write bytecode, each would compile anew.
bytecode: build
	$(BIN)/python -m compileall -q portackpt tests/support

# torch's idle threads would spin, and take the core from the other worker.
test test-slow: export OMP_WAIT_POLICY := passive

test: bytecode
	$(BIN)/pytest -n 2 -m "not slow"

$(VENV)/.libraries: $(VENV)/.dependencies tests/backends/libraries/requirements.txt
	$(INSTALL) -r requirements-dev.txt -r tests/backends/libraries/requirements.txt
	$(INSTALL) --no-deps timm
	touch $@

# Sorted by their number of tests, the longest files would all come last, and on one worker.
test-slow: bytecode $(VENV)/.libraries
	$(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder -m slow

demo: $(VENV)/.built
	$(BIN)/python examples/resume.py
	$(BIN)/python examples/demo.py

$(VENV)/.docs: $(VENV)/.dependencies requirements-docs.txt
	$(INSTALL) -r requirements-docs.txt
	touch $@

# A broken link or anchor, or a docstring that names an argument which does not exist, fails it.
# ruff, from the other requirements, formats the signatures.
docs: $(VENV)/.docs
	NO_MKDOCS_2_WARNING=1 PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/mkdocs build
	@echo "Open build/site/index.html. To search it too, serve it and open http://127.0.0.1:8000:"
	@echo "  $(PYTHON) -m http.server --bind 127.0.0.1 --directory build/site"

$(VENV)/.peers: $(VENV)/.dependencies benchmarks/requirements.txt
	$(INSTALL) -r requirements-dev.txt -r benchmarks/requirements.txt
	$(INSTALL) --no-deps torch-checkpointing==0.1.1 zipnn==0.5.4
	touch $@

bench: build $(VENV)/.peers
	$(BIN)/python benchmarks/compare.py --folder build --json build/bench.json
	THP_MEM_ALLOC_ENABLE=1 $(BIN)/python benchmarks/compare.py large-load large-cold \
	  --folder build --json build/bench-huge-pages.json
	$(BIN)/python benchmarks/chart.py build/bench.png build/bench.json build/bench-huge-pages.json
	$(BIN)/python benchmarks/jobs.py --folder build
	$(BIN)/python benchmarks/wide.py --folder build
	$(BIN)/python benchmarks/properties.py --folder build
	$(BIN)/python benchmarks/orbax_peer.py --folder build
	$(BIN)/python benchmarks/collective.py --folder build
	$(BIN)/python benchmarks/scaling.py --folder build
	$(BIN)/python benchmarks/sharded.py --folder build
	$(BIN)/python benchmarks/incremental.py --folder build
	$(BIN)/python benchmarks/compression.py --folder build
	$(BIN)/python benchmarks/trainer.py --folder build
	$(BIN)/python benchmarks/other_formats.py --folder build
	$(BIN)/python benchmarks/converting.py --folder build --gib 0.5
	$(BIN)/python benchmarks/publishing.py --folder build
	$(BIN)/python benchmarks/editing.py --folder build
	$(BIN)/python benchmarks/uploading.py --folder build
	$(BIN)/python benchmarks/command.py --folder build
	$(BIN)/python benchmarks/stats.py --folder build
	$(BIN)/python benchmarks/interrupts.py --folder build --gib 2 --rounds 3
	$(BIN)/python benchmarks/refusals.py --folder build --large

# It installs nothing. PYTHON needs torch, NumPy, h5py, pybind11, setuptools, fsspec, rich and pytest.
# What needs another package is skipped by name. Each part runs even if an earlier one has failed.
gpu-check: export PYTHONPATH := $(CURDIR):$(CURDIR)/tests
gpu-check:
	$(PYTHON) setup.py --quiet build_ext --inplace
	mkdir -p build
	status=0; \
	  $(PYTHON) -m pytest -q -p support.missing -m "device and not slow" $(DEVICE_TESTS) || status=1; \
	  $(PYTHON) benchmarks/one_rank.py --folder build || status=1; \
	  $(PYTHON) benchmarks/accelerator.py --folder build && exit $$status

lint: lint-python lint-native

lint-python: build
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

lint-native: $(VENV)/.dependencies
	@clang-format --dry-run --Werror $(NATIVE_SOURCES)
	@printf '%s\n' $(filter-out csrc/tests/%,$(wildcard csrc/*/*.cpp)) | xargs -P $(JOBS) -I{} \
	  clang-tidy --quiet {} -- -std=c++17 $(WARNINGS) -Icsrc -Icsrc/include $(PYBIND_INCLUDES)

vectors: build
	PYTHONPATH=tests $(BIN)/python -m spec.make_vectors

# The targets from here on need CMake.
native:
	cmake -S . -B build/native -DPORTACKPT_BUILD_TESTS=ON -DPORTACKPT_WERROR=ON
	cmake --build build/native

test-core: native
	cd build/native && ctest --output-on-failure

# These need Clang and its runtimes: on Debian 12, clang and libclang-rt-14-dev.
asan: SANITIZE := address,undefined
tsan: SANITIZE := thread
asan tsan:
	cmake -S . -B build/$@ -DCMAKE_C_COMPILER=clang -DCMAKE_CXX_COMPILER=clang++ \
	  -DCMAKE_BUILD_TYPE=None -DCMAKE_CXX_FLAGS=-O1 \
	  -DPORTACKPT_BUILD_TESTS=ON -DPORTACKPT_SANITIZE=$(SANITIZE)
	cmake --build build/$@ --target sanitized

test-asan test-tsan: test-%: %
	build/$*/core_tests

FUZZ_SECONDS ?= 1200
FUZZ := build/asan/fuzz_reader -max_len=20480 -timeout=60 -print_final_stats=1 \
  -artifact_prefix=build/asan/
SEEDS := $(addprefix spec/vectors/,valid invalid columns incremental sharded directories)

# libFuzzer adds to the first folder that it is given.
fuzz-short: asan
	rm -rf build/asan/short-corpus && mkdir build/asan/short-corpus
	$(FUZZ) -seed=1 -runs=10000 -verbosity=0 build/asan/short-corpus $(SEEDS)

fuzz: asan
	mkdir -p build/asan/corpus
	$(FUZZ) -max_total_time=$(FUZZ_SECONDS) build/asan/corpus $(SEEDS)

test-sanitizers: test-asan fuzz-short test-tsan

test-cpp test-libtorch test-julia: test-%: build
	$(BIN)/pytest tests/native/test_$*.py

test-install: build
	$(BIN)/pytest tests/release/test_install.py -k sdist

$(VENV)/.release: $(VENV)/.dependencies tests/release/requirements.txt
	$(INSTALL) -r requirements-dev.txt -r tests/release/requirements.txt
	touch $@

# Here a missing compiler or emulator is a failure, not a skip. CONTRIBUTING.md lists the packages.
release-check: build $(VENV)/.release
	CI=true $(BIN)/pytest -rsP tests/release tests/native/test_platforms.py
