"""Rewrites that add the engine's features to a recorded graph, so that no model has to know them."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import attrs

from tokenplane import kernels
from tokenplane_engine.graph.recording import FINAL_HIDDEN, Graph, Node, StepInput, Value


class Adapted(NamedTuple):
    """The adapters on the device, and the weights that they may adapt."""

    pages: kernels.LoraPages
    modules: Mapping[str, int]
    """For each weight's name, its column in the adapters' tables."""


def drop_prompt_inputs(graph: Graph) -> Graph:
    """Remove the sums and products with a prompt's embeddings, for a step that holds none."""
    absent = set(graph.prompt_inputs.values())
    replacements: dict[Value, Value] = {}
    nodes = []
    for node in graph.nodes:
        node = node.reading(replacements)
        if node.out and absent.intersection(node.inputs):
            (replacements[node.out],) = (value for value in node.inputs if value not in absent)
        else:
            nodes.append(node)
    marks = {name: replacements.get(value, value) for name, value in graph.marks.items()}
    return attrs.evolve(graph, nodes=tuple(nodes), prompt_inputs={}, marks=marks)


def add_taps(graph: Graph, marks: Iterable[str]) -> Graph:
    """Keep the marked values for a drafter to read. That takes a buffer for each, and no kernel."""
    outputs, taps = dict(graph.outputs), dict(graph.taps)
    for name in marks:
        if name == FINAL_HIDDEN:  # It is only wanted where there are logits.
            outputs[name] = graph.marks[name]
        else:
            taps[name] = graph.marks[name]
    return attrs.evolve(graph, outputs=outputs, taps=taps)


def add_adapters(graph: Graph, adapted: Adapted) -> Graph:
    """Follow each projection that an adapter may change with a `Lora` kernel."""
    nodes: list[Node] = []
    for node in graph.nodes:
        if node.kernel is not kernels.Linear or node.operands["weight"].name not in adapted.modules:
            nodes.append(node)
            continue
        assert node.out is not None
        base = node.out.like()
        operands = {
            "x": node.operands["x"],
            "base": base,
            "choices": StepInput.ADAPTERS,
            "pages": adapted.pages,
            "module": adapted.modules[node.operands["weight"].name],
        }
        nodes.append(attrs.evolve(node, out=base))
        nodes.append(attrs.evolve(node, kernel=kernels.Lora, operands=operands, name=f"{node.name}.lora"))
    return attrs.evolve(graph, nodes=tuple(nodes))


def trim_rows(graph: Graph) -> Graph:
    """Run the end of the graph only on the rows whose outputs are wanted.

    In a prefill that is one row for each sequence. It saves the last layer's MLP and nearly all of the LM head.
    """
    cut = _best_cut(graph)
    nodes = list(graph.nodes[:cut])
    kept: dict[Value, Value] = {}
    for value in _crossing(graph, cut):
        kept[value] = value.like()
        operands = {"x": value, "indices": StepInput.OUTPUT_ROWS}
        nodes.append(Node(kernel=kernels.Gather, operands=operands, out=kept[value], name="output_rows", trimmed=True))
    nodes += (attrs.evolve(node.reading(kept), trimmed=True) for node in graph.nodes[cut:])
    outputs = {name: kept.get(value, value) for name, value in graph.outputs.items()}
    return attrs.evolve(graph, nodes=tuple(nodes), outputs=outputs)


def _best_cut(graph: Graph) -> int:
    """Return the index of the first node to trim.

    It is after the last node that needs every row, and before the next matrix product.
    Between those two, it is where the fewest values cross, because each of them takes a `Gather`.
    """
    nodes, tapped = graph.nodes, set(graph.taps.values())
    earliest = 0
    for index, node in enumerate(nodes):
        reads_step_ids = node.kernel in (kernels.Embedding, kernels.Rope)  # Tokens and positions have every row.
        if not issubclass(node.kernel, kernels.RowKernel) or reads_step_ids or node.out in tapped:
            earliest = index + 1
    products = (index for index in range(earliest, len(nodes)) if nodes[index].kernel is kernels.Linear)
    latest = next(products, len(nodes))
    return min(range(earliest, latest + 1), key=lambda cut: len(_crossing(graph, cut)))


def _crossing(graph: Graph, cut: int) -> list[Value]:
    """Return the values that exist before node `cut`, and are needed from there on."""
    later = graph.nodes[cut:]
    computed_later = {node.out for node in later}
    needed = [value for node in later for value in node.inputs] + list(graph.outputs.values())
    return [value for value in dict.fromkeys(needed) if value not in computed_later]
