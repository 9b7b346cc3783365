# The slow tests make their checkpoints with the real tools, in two environments: one of today's releases, and one of
# those that wrote most of the files that are published. Both find torch and all else in the main environment.
TOOLS_quantizers := gptqmodel==7.7.0 llmcompressor==0.15.0 compressed-tensors==0.20.1 auto-round==0.16.1
TOOLS_old-quantizers := autoawq==0.2.9 llmcompressor==0.9.0.5 compressed-tensors==0.13.0
QUANTIZERS := $(VENV)-quantizers $(VENV)-old-quantizers
SITE_OF := -c "import sysconfig; print(sysconfig.get_path('purelib'))"

.PHONY: test-prequantized clean-prequantized

test-full: test-prequantized

# One process, so that each tool starts once.
test-prequantized: $(QUANTIZERS:%=%/.installed) ## Install the quantisers, and test the checkpoints that they write
	OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/pytest tests/prequantized -m "slow or not slow"

clean: clean-prequantized
clean-prequantized: ## Remove the quantisers' environments
	rm -rf $(QUANTIZERS)

$(QUANTIZERS:%=%/.installed): $(VENV)-%/.installed: requirements/%.txt tests/prequantized/rules.mk | $(VENV)/.test
	$(BIN)/python -m venv $(@D)
	$(BIN)/python $(SITE_OF) > "$$($(@D)/bin/python $(SITE_OF))/main.pth"
	$(@D)/bin/python -m pip install --quiet --no-warn-conflicts -r $<
	$(@D)/bin/python -m pip install --quiet --no-deps --no-build-isolation $(TOOLS_$*)
	@touch $@
