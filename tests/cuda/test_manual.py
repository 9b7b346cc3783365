"""The example in docs/cuda.md runs, and prints what its comment says."""

import re
from pathlib import Path


def test_the_example_of_a_tensor_map(gpu, capsys):
    (example,) = re.findall(r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/cuda.md").read_text(), re.S)
    exec(example, {})
    assert f"# {capsys.readouterr().out.strip()}:" in example
