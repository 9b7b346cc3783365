# What the server's slow tests need. From the Makefile this takes PYTHON, VENV, INSTALL and the target $(VENV)/.test.
# lm-eval brings many packages and pins some, so it gets an environment of its own.
LM_EVAL_VENV ?= $(VENV)-lm-eval
export LM_EVAL_VENV

test-full test-slow: $(VENV)/.server $(LM_EVAL_VENV)/.installed

$(VENV)/.server: requirements/server.txt | $(VENV)/.test
	$(INSTALL) -r requirements/server.txt
	@touch $@

$(LM_EVAL_VENV)/.installed: requirements/lm-eval.txt
	$(PYTHON) -m venv $(LM_EVAL_VENV)
	$(LM_EVAL_VENV)/bin/python -m pip install --quiet -r requirements/lm-eval.txt
	@touch $@
