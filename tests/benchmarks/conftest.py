from tests.support.fixtures import tiny  # noqa: F401
