from tests.support.fixtures import open_llm, tiny  # noqa: F401
