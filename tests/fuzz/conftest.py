import pytest


@pytest.fixture(params=[20, pytest.param(120, marks=pytest.mark.slow)])
def count(request):
    """Of the faults that each test tries."""
    return request.param
