# Every target installs what it needs into .venv. It takes Python 3.10 or newer, make and a C++ compiler.
# `make help` prints the `##` comment of each target, here and in the rules.mk files under tests/.
PYTHON ?= python3
VENV ?= .venv
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PROMPT ?= Why is the sky blue?
BACKEND ?= cpu

BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet
NATIVE := $(wildcard plugins/cpu/native/*.cpp plugins/cpu/native/*.h plugins/cpu/native/simd/*.h)
CUDA_NATIVE := $(wildcard plugins/cuda/src/tokenplane_cuda/kernels/* tests/plugins/cuda/emulator/machine/* benchmarks/host/*.cpp)
PRODUCT := core engine plugins/reference plugins/cpu
EXAMPLES := examples/torch-backend examples/starcoder2-model
DIST ?= dist
# The tests run side by side, so no library may take every core for itself.
PYTEST := OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist worksteal
# The tests start hundreds of processes. Let the first compile the modules that it imports, and keep them for the rest.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run help check test test-full test-quick test-main test-slow lint format conform clean bench dist

run: $(VENV)/.product ## Answer PROMPT with MODEL on BACKEND
	@$(BIN)/tokenplane generate "$(MODEL)" "$(PROMPT)" --chat --backend $(BACKEND) --max-tokens 256

help: ## List the targets
	@awk -F ':.* ## ' '/^[a-z-]+:.* ## / { printf "%-18s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)

check: $(VENV)/.test ## Run lint and the quick tests, in under 3 minutes
	@$(MAKE) --no-print-directory -j2 lint test-quick

test-quick: $(VENV)/.test ## Run one case of each test, less the costly tests that tests/conftest.py lists
	$(PYTEST) --quick -m "not slow and not own_target" --conform-backend cpu --conform-envelope small

test: $(VENV)/.test ## Run what CI runs: lint, test-main and test-ttnn
	@$(MAKE) --no-print-directory -j2 test-main lint test-ttnn

test-main: $(VENV)/.test ## Run the tests of the main environment that are not marked slow
	$(PYTEST) -m "not slow and not own_target"

test-full: test ## Run test and all the slow tests: test-slow, test-ttnn-slow, test-ray and test-install
	@$(MAKE) --no-print-directory -j2 test-slow test-ttnn-slow

test-slow: $(VENV)/.test ## Run the tests of the main environment that are marked slow
	$(PYTEST) -m "slow and not own_target"

lint: $(VENV)/.test ## Check with ruff, clang-format, mypy and import-linter
	$(BIN)/ruff check
	$(BIN)/ruff format --check --quiet
	@$(BIN)/clang-format --dry-run --Werror $(NATIVE) $(CUDA_NATIVE)
	$(BIN)/mypy
	PYTHONPATH=plugins/ttnn/src $(BIN)/lint-imports --no-cache

format: $(VENV)/.test ## Format the Python, C++ and CUDA code, and apply ruff's safe fixes
	$(BIN)/ruff check --fix-only --quiet
	$(BIN)/ruff format --quiet
	@$(BIN)/clang-format -i $(NATIVE) $(CUDA_NATIVE)

conform: ## Run the conformance suite on BACKEND, and write its report into reports/
ifeq ($(BACKEND),ttnn)
conform: conform-ttnn
else
conform: $(VENV)/$(if $(filter cuda,$(BACKEND)),.cuda,.conformance)
	@mkdir -p reports
	$(BIN)/tokenplane conform --backend $(BACKEND) --report reports/$(BACKEND).json --html reports/$(BACKEND).html \
		$(addprefix --stand-in ,$(wildcard tests/plugins/$(BACKEND)/stand_in.py))
endif

bench: $(VENV)/.bench ## Run the benchmarks, with ARGS as their options
	$(BIN)/python -m benchmarks $(ARGS)

# Each wheel is built from its source package, which shows that to be whole.
dist: $(VENV)/.build ## Build the wheels and source packages into DIST
	rm -f $(DIST)/tokenplane*.whl $(DIST)/tokenplane*.tar.gz
	set -e; for part in $(PRODUCT) plugins/cuda plugins/ttnn tests/conformance; do \
		TOKENPLANE_RELEASE=1 $(BIN)/python -m build --outdir $(DIST) $$part; done

clean: ## Remove the environments and all that was built
	rm -rf $(VENV) $(TTNN_VENV) $(LM_EVAL_VENV) build dist reports

$(VENV)/pyvenv.cfg:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.product: $(PRODUCT:%=%/pyproject.toml) plugins/cpu/CMakeLists.txt $(NATIVE) | $(VENV)/pyvenv.cfg
	@echo "Installing Tokenplane and compiling its kernels, which takes a few minutes" >&2
	$(INSTALL) $(PRODUCT:%=-e ./%)
	@touch $@

$(VENV)/.build: | $(VENV)/pyvenv.cfg
	$(INSTALL) "build>=1.2"
	@touch $@

$(VENV)/.conformance: tests/conformance/pyproject.toml | $(VENV)/.product
	$(INSTALL) -e ./tests/conformance
	@touch $@

$(VENV)/.cuda: requirements/cuda.txt plugins/cuda/pyproject.toml | $(VENV)/.conformance
	$(INSTALL) -r requirements/cuda.txt -e ./plugins/cuda
	@touch $@

$(VENV)/.test: requirements/test.txt $(EXAMPLES:%=%/pyproject.toml) | $(VENV)/.cuda
	$(INSTALL) --no-compile -r requirements/test.txt -e "./engine[serve,onnx]" $(EXAMPLES:%=-e ./%)
	@touch $@

# GCC 12 drops the stores that set up llama.cpp's AMX registers as dead, and llama.cpp then dies at its first use of one.
GCC_WITH_AMX = $(shell grep -qs amx_tile /proc/cpuinfo && $(CXX) --version | grep "Free Software")
$(VENV)/.bench: requirements/bench.txt | $(VENV)/.test
	@echo "Installing the peers; llama.cpp takes about ten minutes to compile" >&2
	$(if $(GCC_WITH_AMX),CXXFLAGS="$$CXXFLAGS -fno-tree-dse -fno-dse") $(INSTALL) -r requirements/bench.txt
	@touch $@

include $(sort $(shell find tests -name rules.mk))
