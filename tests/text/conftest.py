from tests.engine.conftest import editable, open_llm, tiny  # noqa: F401
