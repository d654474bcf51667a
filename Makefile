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
CONSTRAINTS ?= constraints.txt
# The oldest releases that cmake/cuda.cmake and pyproject.toml accept.
OLDEST_CUDA ?= 12.2
OLDEST_TORCH ?= 2.8.0
# The releases that the engines' tests install. The oldest vLLM that is served is 0.26.0.
VLLM ?= 0.36.0
SGLANG ?= 1.0.1

export PATH := $(abspath $(VENV))/bin:$(PATH)
pip_install := $(VENV)/bin/python -m pip install --no-compile --constraint $(CONSTRAINTS)
site_packages = $(shell $(VENV)/bin/python -c 'import site; print(site.getsitepackages()[0])')
build_dir = build/make-$(or $(subst $() ,-,$(strip $(CHIPS))),cpu)
oldest_toolkit = $(abspath build/cuda-$(OLDEST_CUDA))
cpp_sources = $(shell find include src python/bindings tests examples -name '*.[ch]' -o -name '*.[ch]pp' -o -name '*.cu' -o -name '*.cuh')

.PHONY: run test test-sglang test-vllm install tools lint lint-cpp lint-layers lint-python sanitize dist clean
.PHONY: memcheck test-oldest-nvcc test-oldest-torch test-packaging

# Serves the built-in workload. ARGS go to `latentia replay`.
run: install
	$(VENV)/bin/latentia replay $(ARGS)

# GoogleTest and pytest. Tests that need a GPU are skipped without one. ARGS go to pytest.
test: install $(VENV)/.group-test
	$(VENV)/bin/cmake --build $(build_dir)
	$(VENV)/bin/ctest --test-dir $(build_dir) --output-on-failure --no-tests=error
	$(VENV)/bin/python -m pytest $(ARGS)

# A plug-in in the real engine. Each release pins its own PyTorch, so it gets an environment of its
# own, which takes several gigabytes. ARGS go to pytest.
test-vllm: test-engine-vllm-$(VLLM)
test-sglang: test-engine-sglang-$(SGLANG)

test-engine-%: engine = $(firstword $(subst -, ,$*))
# Without bytecode, each of the tests' many processes would compile the engine's source again.
test-engine-%: export PYTHONDONTWRITEBYTECODE =
test-engine-%: build/engine-%.txt
	$(MAKE) VENV=build/$* CONSTRAINTS=$< build_dir=$(build_dir)-$* build/$*/.group-test-$(engine) install
	PATH=$(abspath build/$*)/bin:$$PATH PYTHONPATH=tests/python:tests/engines:tests/$(engine) \
	  python -m pytest tests/$(engine) $(ARGS)

# The small GPU tests under compute-sanitizer, which checks only our kernels. PyTorch's allocator is
# turned off because it would hide an access that strays from one tensor into another.
# Host backtraces are off because with them no test's tensors are freed, and the GPU fills up.
memcheck: install $(VENV)/.group-test
	@test -n "$(CHIPS)" || { echo "make memcheck needs a GPU" >&2; exit 1; }
	PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool memcheck --error-exitcode 1 \
	  --show-backtrace device --kernel-name kns=latentia \
	  $(VENV)/bin/python -m pytest -m "memcheck and gpu" $(ARGS)

# Compiles the library and links the example with the oldest nvcc, which micromamba installs.
test-oldest-nvcc: tools $(oldest_toolkit)/bin/nvcc
	$(VENV)/bin/cmake --preset release -B build/nvcc-$(OLDEST_CUDA) -DCMAKE_PREFIX_PATH=$(site_packages) \
	  -DCMAKE_CUDA_COMPILER=$(oldest_toolkit)/bin/nvcc \
	  -DCUDAToolkit_ROOT=$(oldest_toolkit)/targets/$$(uname -m | sed s/aarch64/sbsa/)-linux \
	  -DLATENTIA_CUDA=ON '-DLATENTIA_CUDA_ARCHITECTURES=80;90' -DLATENTIA_TESTS=ON
	$(VENV)/bin/cmake --build build/nvcc-$(OLDEST_CUDA) --target decode_step
	$(VENV)/bin/ctest --test-dir build/nvcc-$(OLDEST_CUDA) --tests-regex '^example$$' --output-on-failure

# pytest under the oldest PyTorch, in an environment of its own. ARGS go to pytest.
test-oldest-torch: build/torch-$(OLDEST_TORCH).txt
	$(MAKE) VENV=build/torch-$(OLDEST_TORCH) CONSTRAINTS=$< build_dir=$(build_dir)-torch-$(OLDEST_TORCH) \
	  install build/torch-$(OLDEST_TORCH)/.group-test
	build/torch-$(OLDEST_TORCH)/bin/python -m pytest $(ARGS)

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

lint: lint-layers lint-cpp lint-python

# Each folder of src/ includes only those below it, and the extension does not import its package.
lint-layers:
	$(PYTHON) .ci/check_layers.py

# clang-format and clang-tidy come from the system.
lint-cpp: tools
	@clang-format --dry-run --Werror $(cpp_sources)
	$(VENV)/bin/cmake --preset cpu -B build/lint --log-level=WARNING \
	  -DPython_EXECUTABLE=$(abspath $(VENV))/bin/python
	@echo $(filter-out examples/gpu_%,$(filter %.cpp,$(cpp_sources))) | xargs -n 1 -P $$(nproc) clang-tidy --quiet -p build/lint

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

$(VENV)/.group-%: $(VENV)/.created pyproject.toml $(CONSTRAINTS)
	$(pip_install) --quiet --group $*
	touch $@

.PRECIOUS: build/engine-%.txt
build/engine-%.txt:
	mkdir -p build
	echo $(subst -,==,$*) >$@

build/torch-%.txt: constraints.txt
	mkdir -p build
	sed 's/^torch==.*/torch==$*/' $< >$@

$(oldest_toolkit)/bin/nvcc:
	micromamba create --yes --quiet --prefix $(oldest_toolkit) --channel conda-forge \
	  cuda-version=$(OLDEST_CUDA) cuda-nvcc-impl cuda-cudart-static
