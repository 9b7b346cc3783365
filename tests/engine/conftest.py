from tests.support.fixtures import editable, open_llm, tiny  # noqa: F401
