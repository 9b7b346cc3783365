import pytest

from tests.support.paths import ROOT


@pytest.fixture(scope="session")
def passage():
    """3,000 bytes of prose, which are as many of the tiny models' tokens."""
    return ROOT / "tests/data/passage.txt"
