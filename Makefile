# make demo, make test and make lint each set up all that they need, in .venv and build/.

PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
BUILD := build/release
SOURCES := $(shell find src bindings machines cmake -type f) CMakeLists.txt pyproject.toml
CPP_FILES = $(shell find src bindings tests cmake -name '*.cpp' -o -name '*.h')
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)

export PATH := $(BIN):$(PATH)
export CMAKE_BUILD_PARALLEL_LEVEL := $(JOBS)

.PHONY: setup demo test lint format clean

setup: .venv/built

demo: setup
	$(BIN)/python -m examples.demo

test: setup
	cmake --build $(BUILD) --target smalti_tests
	$(BUILD)/smalti_tests --gtest_brief=1
	$(BIN)/python -m pytest -q -n $(JOBS)

lint: setup
	scripts/install-packages clang clang-format clang-tidy
	clang-format --dry-run --Werror $(CPP_FILES)
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy
	scripts/tidy $(BUILD) $(JOBS) $(filter %.cpp,$(CPP_FILES))

format: .venv/tools
	clang-format -i $(CPP_FILES)
	$(BIN)/ruff format

clean:
	rm -rf .venv build

.venv/tools:
	scripts/install-packages g++ libfmt-dev libtomlplusplus-dev libgtest-dev
	$(PYTHON) -c 'import ensurepip, sysconfig, os; os.stat(sysconfig.get_path("include") + "/Python.h")' \
	  2>/dev/null || scripts/install-packages python3-venv python3-dev
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q cmake ninja nanobind ruff scikit-build-core
	touch $@

# An editable install: Python files are read from the tree, and C++ is rebuilt when it changes.
.venv/built: .venv/tools $(SOURCES)
	@echo "Building Smalti. The first time, this takes some minutes."
	$(BIN)/pip install -q --no-build-isolation --config-settings build-dir=$(BUILD) \
	  --config-settings cmake.define.SMALTI_TESTS=ON --editable '.[test,lint]'
	touch $@
