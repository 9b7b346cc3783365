# Ray is large, so it joins the environment only for these tests. They run one at a time: each starts a dozen processes.
.PHONY: test-ray

test-full: test-ray

test-ray: $(VENV)/.ray ## Install Ray, and run the tests of replicas on it
	OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/pytest tests/engine/frontends/cluster -m slow

$(VENV)/.ray: requirements/ray.txt | $(VENV)/.test
	$(INSTALL) -r requirements/ray.txt
	@touch $@
