"""The PyTorch example. The suite itself runs on it as on every installed backend."""

import ast
import subprocess
import sys

import pytest

import tokenplane as tp
from tests.support.conformance_runs import WHOLE, failures, run_suite
from tests.support.paths import ROOT
from tokenplane import hookimpl, kernels
from tokenplane_engine import LLM, SamplingParams

SOURCES = list((ROOT / "examples/torch-backend").rglob("*.py"))


def test_it_is_short_and_uses_public_names_only():
    assert sum(len(path.read_text().splitlines()) for path in SOURCES) < 400
    public = {"tokenplane": tp.__all__, "tokenplane.kernels": kernels.__all__}
    aliases = {"tp": "tokenplane", "kernels": "tokenplane.kernels"}
    for node in (node for path in SOURCES for node in ast.walk(ast.parse(path.read_text()))):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("tokenplane") and "torch" not in node.module:
            assert {alias.name for alias in node.names} <= set(public[node.module])
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in aliases:
            assert node.attr in public[aliases[node.value.id]]


def test_auto_neither_picks_it_nor_imports_torch():
    script = "import sys, tokenplane as tp; print(*(b.name for b in tp.list_backends()), 'torch' in sys.modules)"
    *order, imported = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert order.index("reference") < order.index("torch")
    assert imported == "False"


def test_a_compiled_trace_is_one_graph_and_launches_nothing(tiny_folder):
    class Counting:
        launches, records = 0, ()

        @hookimpl
        def launch(self):
            self.launches += 1

        @hookimpl(wrapper=True)
        def capture_trace(self):
            self.records += ((yield),)
            return self.records[-1]

    counting, params = Counting(), SamplingParams(temperature=0, max_tokens=20, ignore_eos=True)
    options = {"compile": True, "compiler": "aot_eager"}
    with LLM(
        tiny_folder, backend="torch", backend_options=options, extensions=[counting], trace="all", num_blocks=4
    ) as llm:
        (compiled,) = llm.generate([[1, 2, 3]], params)
    with LLM(tiny_folder, backend="reference") as llm:
        assert compiled.outputs[0].token_ids == llm.generate([[1, 2, 3]], params)[0].outputs[0].token_ids
    assert (counting.launches, len(counting.records)) == (0, 2)
    for record in counting.records:
        assert sum("attend" in str(node.target) for node in record.graph.graph.nodes) == 2


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.parametrize(
    ("options", "selectors"),
    [
        ({}, ("envelope",)),
        ({"dtype": "bfloat16"}, ()),
        ({"dtype": "float16"}, ()),
        ({"compile": True, "compiler": "aot_eager"}, ("traces", "models/test_schedules.py::test_llama[decode_only]")),
        ({"compile": True}, ("traces/test_replay.py::test_decoding_across_the_edge_of_a_page",)),
    ],
)
def test_it_conforms_under_each_option(options, selectors):
    report = run_suite("torch", *selectors, envelope=WHOLE, **options)
    assert failures(report) == {}
    assert report["counts"]["passed"]
