# Every target installs what it needs into .venv. It takes Python 3.10 or newer, make and a C++ compiler.
PYTHON ?= python3
VENV ?= .venv
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PROMPT ?= Why is the sky blue?
BACKEND ?= cpu

BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet
NATIVE := $(wildcard plugins/cpu/native/*.cpp plugins/cpu/native/*.h plugins/cpu/native/simd/*.h)
PRODUCT := core engine plugins/reference plugins/cpu

.PHONY: run test test-full lint conform bench clean

run: $(VENV)/.product
	@$(BIN)/tokenplane generate "$(MODEL)" "$(PROMPT)" --chat --backend $(BACKEND) --max-tokens 256

test: lint
	$(BIN)/pytest

test-full: test
	$(BIN)/pytest -m slow

lint: $(VENV)/.test
	$(BIN)/ruff check
	$(BIN)/ruff format --check --quiet
	@$(BIN)/clang-format --dry-run --Werror $(NATIVE)
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

conform: $(VENV)/.conformance
	@mkdir -p reports
	$(BIN)/tokenplane conform --backend $(BACKEND) --report reports/$(BACKEND).json --html reports/$(BACKEND).html \
		$(addprefix --stand-in ,$(wildcard tests/$(BACKEND)/stand_in.py))

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks $(ARGS)

clean:
	rm -rf $(VENV) build reports

$(VENV)/pyvenv.cfg:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.product: $(PRODUCT:%=%/pyproject.toml) plugins/cpu/CMakeLists.txt $(NATIVE) | $(VENV)/pyvenv.cfg
	@echo "Installing Tokenplane and compiling its kernels, which takes a minute or two" >&2
	$(INSTALL) $(PRODUCT:%=-e ./%)
	@touch $@

$(VENV)/.conformance: tests/conformance/pyproject.toml | $(VENV)/.product
	$(INSTALL) -e ./tests/conformance
	@touch $@

$(VENV)/.test: requirements/test.txt examples/torch-backend/pyproject.toml | $(VENV)/.conformance
	$(INSTALL) -r requirements/test.txt -e ./examples/torch-backend
	@touch $@

$(VENV)/.bench: requirements/bench.txt | $(VENV)/.test
	@echo "Installing the peers; llama.cpp takes about ten minutes to compile" >&2
	$(INSTALL) -r requirements/bench.txt
	@touch $@
