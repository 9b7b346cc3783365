# The installs are made with PYTHONS: by default 3.10 and the newest that is on PATH or in pyenv.
.PHONY: test-install

test-full: test-install

test-install: $(VENV)/.test $(VENV)/.build ## Build the packages, and install them as users do
	$(MAKE) --no-print-directory dist DIST=build/dist
	PYTHONS="$(PYTHONS)" $(PYTEST) tests/install -m slow
