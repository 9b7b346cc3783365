"""Which matrices a device may keep in its narrowest format."""

import pytest

from tests.support.tiny_families import save_family
from tokenplane_engine.graph.tolerance import tolerant_matrices
from tokenplane_engine.models.description import read_description


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("gemma2", {"mlp.gate_proj", "mlp.up_proj"}),
        ("phi3", {"mlp.gate_up_proj.gate", "mlp.gate_up_proj.up"}),
        ("qwen2_moe", {f"mlp.{of}{side}_proj" for of in ("", "experts.", "shared_expert.") for side in ("gate", "up")}),
    ],
)
def test_they_are_the_gate_and_up_projections(tmp_path, family, expected):
    names = tolerant_matrices(read_description(save_family(tmp_path, family)).graph)
    assert all(name.startswith("model.layers.") for name in names)
    assert {name.split(".", 3)[3].removesuffix(".weight") for name in names} == expected
