"""The example in docs/cuda.md runs, and prints what its comment says."""

import re

from tests.support.paths import ROOT


def test_the_example_of_a_tensor_map(gpu, capsys):
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/cuda.md").read_text(), re.S)
    exec(example, {})
    assert f"# {capsys.readouterr().out.strip()}:" in example
