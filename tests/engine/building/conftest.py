import pytest

from tokenplane_engine import BuilderConfig, build


@pytest.fixture
def built(tiny, tmp_path):
    """Builds an engine, by default from the tiny model, and returns its folder."""

    def make(source=tiny, name="engine", quantization=None, vocab_map=None, pack=True, **keys):
        build(source, tmp_path / name, BuilderConfig(**keys), quantization=quantization, vocab_map=vocab_map, pack=pack)
        return tmp_path / name

    return make
