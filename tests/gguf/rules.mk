# These make their inputs with llama.cpp's own converter and quantiser. They run one at a time: a model takes 13 GB.
.PHONY: test-gguf

test-full: test-gguf

test-gguf: $(VENV)/.bench ## Build llama.cpp, and run the tests of the GGUF files that it makes
	OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/pytest tests/gguf -m "slow or not slow"
