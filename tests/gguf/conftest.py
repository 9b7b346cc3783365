import pytest

from tests.support.fixtures import open_llm, tiny  # noqa: F401
from tests.support.llama_cpp_models import EVERY, FUSED, save_convertible
from tests.support.llama_cpp_tools import convert


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    """Each holds the model as transformers saved it, and as `f32.gguf`. Some have `fused.gguf` too."""
    jobs = {name: save_convertible(tmp_path_factory.mktemp("family"), name) for name in EVERY}
    fusing = {"fuse_qkv": True, "fuse_gate_up_exps": True}
    fused = [jobs[name] | fusing | {"out": jobs[name]["folder"] / "fused.gguf"} for name in FUSED]
    convert([*jobs.values(), *fused])
    return {name: job["folder"] for name, job in jobs.items()}
