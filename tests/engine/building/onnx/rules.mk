# The slow tests make their inputs with the real exporters. Optimum's environment holds an older transformers, and
# finds torch and all else in the main one.
OPTIMUM_VENV ?= $(VENV)-optimum
EXPORTERS := $(VENV)/.exporters $(OPTIMUM_VENV)/.installed
PACKAGES_OF := -c "import sysconfig; print(sysconfig.get_path('purelib'))"

.PHONY: test-onnx clean-onnx

test-slow test-onnx: export OPTIMUM_PYTHON := $(abspath $(OPTIMUM_VENV))/bin/python
test-full test-slow: $(EXPORTERS)

test-onnx: $(EXPORTERS) ## Install the real exporters, and run all tests of the ONNX import
	$(PYTEST) tests/engine/building/onnx -m "slow or not slow"

clean: clean-onnx
clean-onnx: ## Remove Optimum's environment
	rm -rf $(OPTIMUM_VENV)

$(VENV)/.exporters: requirements/exporters.txt | $(VENV)/.test
	$(INSTALL) -r requirements/exporters.txt
	@touch $@

$(OPTIMUM_VENV)/.installed: requirements/optimum.txt | $(VENV)/.test
	$(BIN)/python -m venv $(OPTIMUM_VENV)
	$(BIN)/python $(PACKAGES_OF) > "$$($(OPTIMUM_VENV)/bin/python $(PACKAGES_OF))/main.pth"
	$(OPTIMUM_VENV)/bin/python -m pip install --quiet --no-warn-conflicts -r requirements/optimum.txt
	@touch $@
