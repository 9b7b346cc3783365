"""The code in the guide to writing a backend."""

import re

from tests.support.paths import ROOT


def guide_code(file):
    """The guide's blocks whose first line names that file."""
    guide = (ROOT / "docs/writing-a-backend.md").read_text(encoding="utf-8")
    blocks = re.findall(r"```python\n# (\w+\.py)\b.*?\n(.*?)```", guide, re.DOTALL)
    assert len(blocks) == guide.count("```python"), "a block of the guide is not tested"
    return "\n\n".join(code for name, code in blocks if name == file)
