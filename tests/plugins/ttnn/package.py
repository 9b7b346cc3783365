"""Finds ttnn's files from outside the environment that holds them."""

import os

from tests.support.paths import ROOT


def find_ttnn_package():
    """The package's folder in the environment that rules.mk makes, or None before that is made."""
    environment = ROOT / os.environ.get("TTNN_VENV", ".venv-ttnn")
    return next(environment.glob("lib/python*/site-packages/ttnn"), None)
