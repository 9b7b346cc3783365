import pytest


@pytest.fixture(params=[8, *(pytest.param(count, marks=pytest.mark.slow) for count in (20, 120))])
def count(request):
    """Of the faults that each test tries."""
    return request.param
