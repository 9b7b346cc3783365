# ttnn has wheels for Python 3.10 and 3.12 only, and pins NumPy 1, so it gets an environment of its own.
# From the Makefile this takes VENV, BIN and the target $(VENV)/.test.
TTNN_VENV ?= $(VENV)-ttnn
TTNN_CHIP ?= wormhole
TTNN_PYTHON ?= $(shell for python in python3.12 "$$(pyenv root 2>/dev/null)"/versions/3.12*/bin/python; do \
	[ "$$(uname -sm)" = "Linux x86_64" ] && "$$python" -c pass 2>/dev/null && echo "$$python" && break; done)

TTNN_BIN := $(TTNN_VENV)/bin
TTNN_PARTS := core engine plugins/reference plugins/ttnn tests/conformance
TTNN_NATIVE := dense,experts,head_linear,sinks,sampling,lora,recurrent,encoder
TTNN_MESH_TESTS := tests/plugins/ttnn/test_mesh.py tests/plugins/ttnn/test_shadow_mesh.py
TTNN_MISSING := ttnn needs Python 3.12 on Linux x86_64, and none was found: name one in TTNN_PYTHON
TTNN_PYTEST := OPENBLAS_NUM_THREADS=1 CPU_PYTHON=$(BIN)/python $(TTNN_BIN)/pytest -p no:cacheprovider

# $(call ttnn-conform,CHIP,REPORT). The stand-in is used only where there is no card.
ttnn-conform = mkdir -p reports && OPENBLAS_NUM_THREADS=1 TTNN_CHIP=$1 $(TTNN_BIN)/tokenplane conform --backend ttnn \
	--stand-in tests/plugins/ttnn/stand_in.py --report reports/$2.json --html reports/$2.html
# $(call ttnn-or-skip,TARGET)
ttnn-or-skip = $(if $(TTNN_PYTHON),$(MAKE) --no-print-directory $1,\
	echo "Skipping the Tenstorrent tests: $(TTNN_MISSING)" >&2; test -z "$$CI")

.PHONY: conform-ttnn test-ttnn test-ttnn-slow ttnn-quick-tests ttnn-slow-tests

conform-ttnn: $(TTNN_VENV)/.installed ## Run the conformance suite on ttnn, with a mock of TTNN_CHIP if there is no card
	$(call ttnn-conform,$(TTNN_CHIP),ttnn) --require dense

test-ttnn: $(VENV)/.test ## Run ttnn-quick-tests, if there is a Python for ttnn
	+@$(call ttnn-or-skip,ttnn-quick-tests)

test-ttnn-slow: $(VENV)/.test ## Run ttnn-slow-tests, if there is a Python for ttnn
	+@$(call ttnn-or-skip,ttnn-slow-tests)

ttnn-quick-tests: $(TTNN_VENV)/.installed ## Test the ttnn plugin on the mock device, in an environment of its own
	TTNN_VENV=$(TTNN_VENV) $(BIN)/pytest -p no:cacheprovider tests/plugins/ttnn/test_goldens.py
	TTNN_CHIP=wormhole $(TTNN_PYTEST) tests/plugins/ttnn tests/core
	TTNN_CHIP=t3k $(TTNN_PYTEST) $(TTNN_MESH_TESTS)
	$(call ttnn-conform,wormhole,ttnn-wormhole) --envelope small --require dense -m "dense or essential and (encoder or not models)"
	$(call ttnn-conform,p300,ttnn-p300) --tensor-parallel-size 2 \
		-m "essential and (tensor_parallel or (dense or encoder) and not models)"

ttnn-slow-tests: $(TTNN_VENV)/.installed ## Run its slow tests on both chips and three meshes, and the whole envelope
	TTNN_CHIP=wormhole $(TTNN_PYTEST) tests/plugins/ttnn -m slow
	TTNN_CHIP=blackhole $(TTNN_PYTEST) tests/plugins/ttnn -m "slow or not slow"
	set -e; for board in n300 p300 t3k; do TTNN_CHIP=$$board $(TTNN_PYTEST) $(TTNN_MESH_TESTS) -m "slow or not slow"; done
	$(call ttnn-conform,wormhole,ttnn-wormhole) --envelope small --require $(TTNN_NATIVE),softcap=fallback
	$(call ttnn-conform,blackhole,ttnn-blackhole) --envelope small --require $(TTNN_NATIVE),softcap=fallback
	$(call ttnn-conform,n300,ttnn-n300) --envelope small --tensor-parallel-size 2 --require $(TTNN_NATIVE),tensor_parallel
	$(call ttnn-conform,p300,ttnn-p300) --tensor-parallel-size 2 -m "(dense or tensor_parallel) and essential"
	$(call ttnn-conform,wormhole,ttnn-envelope) envelope --dimension-seconds 10

$(TTNN_VENV)/.installed: requirements/ttnn.txt $(TTNN_PARTS:%=%/pyproject.toml)
	$(if $(TTNN_PYTHON),,$(error $(TTNN_MISSING)))
	$(TTNN_PYTHON) -m venv $(TTNN_VENV)
	$(TTNN_BIN)/python -m pip install --quiet --no-compile -r requirements/ttnn.txt $(TTNN_PARTS:%=-e ./%)
	@touch $@
