# Every target sets up what it needs in .venv and build/. It takes a C++20 compiler and Python 3.10
# or later with its headers; the GPU back ends take nvcc too.

PYTHON ?= python3
VENV ?= .venv
# The compute capabilities to compile for, such as "80 90". By default, those of this machine's GPUs
# that are 8.0 or later.
CHIPS ?= $(sort $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null \
                        | grep -Ex '([89]|[0-9]{2})\.[0-9]' | tr -d .))
# ON fails the build if this nvcc makes a slow Hopper kernel.
CHECK_PTXAS ?= OFF

export PATH := $(abspath $(VENV))/bin:$(PATH)
pip_install := $(VENV)/bin/python -m pip install --no-compile --constraint constraints.txt
site_packages = $(shell $(VENV)/bin/python -c 'import site; print(site.getsitepackages()[0])')
build_dir = build/make-$(or $(subst $() ,-,$(strip $(CHIPS))),cpu)
cpp_sources = $(shell find include src python/bindings tests examples -name '*.[ch]pp' -o -name '*.cu' -o -name '*.cuh')

.PHONY: run test test-vllm install tools lint lint-cpp lint-python sanitize dist test-packaging clean

# Serves the built-in workload. ARGS go to `latentia replay`.
run: install
	$(VENV)/bin/latentia replay $(ARGS)

# GoogleTest and pytest. Tests that need a GPU are skipped without one. ARGS go to pytest.
test: install $(VENV)/.group-test
	$(VENV)/bin/cmake --build $(build_dir)
	$(VENV)/bin/ctest --test-dir $(build_dir) --output-on-failure --no-tests=error
	$(VENV)/bin/python -m pytest $(ARGS)

# The vLLM plug-in, in real engines. vLLM takes several gigabytes.
test-vllm: install $(VENV)/.group-test-vllm
	PYTHONPATH=tests/python:tests/vllm $(VENV)/bin/python -m pytest tests/vllm $(ARGS)

# Builds the package, incrementally, and installs it in the virtual environment.
install: tools
	@echo "Building Latentia for $(if $(CHIPS),compute capability $(CHIPS),the CPU), and installing it with PyTorch. The first time takes minutes."
	@$(pip_install) $(if $(wildcard $(VENV)/bin/latentia),--quiet) --no-build-isolation . \
	  -C build-dir=$(build_dir) -C build.targets=_core \
	  -C cmake.define.LATENTIA_TESTS=$(if $(filter run,$(MAKECMDGOALS)),OFF,ON) \
	  -C cmake.define.CMAKE_EXPORT_COMPILE_COMMANDS=ON \
	  -C cmake.define.LATENTIA_CHECK_PTXAS=$(CHECK_PTXAS) \
	  -C cmake.define.LATENTIA_CUDA=$(if $(CHIPS),AUTO,OFF) \
	  -C 'cmake.define.LATENTIA_CUDA_ARCHITECTURES=$(subst $() ,;,$(strip $(CHIPS)))'

tools: $(VENV)/.group-build

lint: lint-cpp lint-python

# clang-format and clang-tidy come from the system.
lint-cpp: tools
	@clang-format --dry-run --Werror $(cpp_sources)
	$(VENV)/bin/cmake --preset cpu -B build/lint --log-level=WARNING \
	  -DPython_EXECUTABLE=$(abspath $(VENV))/bin/python
	@echo $(filter %.cpp,$(cpp_sources)) | xargs -n 1 -P $$(nproc) clang-tidy --quiet -p build/lint

lint-python: install $(VENV)/.group-lint
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/mypy

# The C++ tests under AddressSanitizer and UBSan.
sanitize: tools
	$(VENV)/bin/cmake --preset sanitize -DCMAKE_PREFIX_PATH=$(site_packages) --log-level=WARNING
	$(VENV)/bin/cmake --build --preset sanitize
	$(VENV)/bin/ctest --test-dir build/sanitize --output-on-failure --no-tests=error

# The sdist, and from it a wheel for every chip.
dist: $(VENV)/.group-packaging
	rm -rf dist
	$(VENV)/bin/python -m build

# Installs the wheel under two PyTorch releases, the last commit from a git URL, and the CMake
# package. It downloads several gigabytes.
test-packaging: tools dist
	$(VENV)/bin/python -m pytest tests/packaging -rP $(ARGS)

clean:
	rm -rf build dist

$(VENV)/.created:
	$(PYTHON) -m venv $(VENV)
	$(pip_install) --quiet 'pip>=25.1'
	touch $@

$(VENV)/.group-%: $(VENV)/.created pyproject.toml constraints.txt
	$(pip_install) --quiet --group $*
	touch $@
