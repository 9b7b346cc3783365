# What the server's slow tests need. From the Makefile this takes VENV, INSTALL and the target $(VENV)/.test.
test-full test-slow: $(VENV)/.server

$(VENV)/.server: requirements/server.txt | $(VENV)/.test
	$(INSTALL) -r requirements/server.txt
	@touch $@
