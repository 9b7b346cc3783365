"""Medusa: head h reads the final hidden state, and predicts the token that is h + 2 positions ahead."""

import heapq
import itertools
import math
from typing import Annotated, Any, NamedTuple

import msgspec

from tokenplane import Array, UnsupportedError
from tokenplane_engine.graph.recording import FINAL_HIDDEN, Graph, Recorder
from tokenplane_engine.layers.linear import Linear
from tokenplane_engine.layers.mlp import ResidualBlock
from tokenplane_engine.layers.module import Module, ModuleList
from tokenplane_engine.models.validation import Count, Size
from tokenplane_engine.scheduling.tree import DraftTree
from tokenplane_engine.speculation.config import MAX_DEPTH, SpeculativeConfig
from tokenplane_engine.speculation.drafter import DraftBudget, DrafterContext, DrafterPlan, Target
from tokenplane_engine.speculation.files import DrafterFiles
from tokenplane_engine.speculation.heads import HiddenStateDrafter
from tokenplane_engine.speculation.row_runner import RowRunner

_RANKS = 10  # Of each head, in the default tree.

Ranks = tuple[int, ...]
"""A path in a tree: for each head in turn, the rank of its token."""


class MedusaConfig(msgspec.Struct):
    hidden_size: Size | None = None
    original_lm_head: Any = False
    logit_scale: Annotated[float, msgspec.Meta(gt=0)] = 1  # Any such value leaves the ranks as they are.
    medusa_num_heads: Size | None = None
    medusa_num_layers: Count | None = None
    # vLLM's names for those two.
    num_heads: Size | None = None
    num_hidden_layers: Count | None = None


class _HeadNames(NamedTuple):
    blocks: list[str]
    projection: str


class Medusa(HiddenStateDrafter):
    def __init__(
        self, context: DrafterContext, files: DrafterFiles, graph: Graph, tree: list[Ranks], token_map: Array | None
    ) -> None:
        super().__init__()
        weights = files.upload(context, graph)
        self.max_depth = len(graph.outputs)
        self.cost = context.share_of_target(weights[graph.nodes[-1].operands["weight"].name])
        self._tree = sorted(tree, key=_prior, reverse=True)
        self._token_map = token_map
        self._runner = RowRunner(context, graph, weights, top_k=1 + max(map(max, tree)))

    def grow(self, budgets: list[DraftBudget], hidden: Array) -> list[DraftTree]:
        heads = self._runner.candidates(hidden=hidden)
        return [self._tree_of(budget, [head.ids[row] for head in heads]) for row, budget in enumerate(budgets)]

    def _tree_of(self, budget: DraftBudget, ranked_ids: list[Array]) -> DraftTree:
        """`ranked_ids` has each head's likeliest tokens, in order."""
        if any(ids[0] < 0 for ids in ranked_ids):
            return DraftTree()
        if self._token_map is not None:
            ranked_ids = [self._token_map[ids] for ids in ranked_ids]
        ranked = [ids.tolist() for ids in ranked_ids]
        usable_ranks = len(ranked[0]) if budget.allows_tree else 1
        paths = (
            [ranked[depth][rank] for depth, rank in enumerate(ranks)]
            for ranks in self._tree
            if len(ranks) <= budget.depth and max(ranks) < usable_ranks
        )
        return DraftTree(paths, budget.nodes)


def plan(config: SpeculativeConfig, target: Target) -> DrafterPlan:
    files = DrafterFiles(config.model, "medusa", {"medusa_head.": "", "medusa_heads.": ""})
    own = files.read_config(MedusaConfig)
    width, vocabulary = target.description.hidden_size, target.description.vocab_size
    files.check_target("hidden_size", own.hidden_size, width)
    if own.original_lm_head:
        raise UnsupportedError(f"{files.folder / 'config.json'}: original_lm_head is not supported")

    names = _find_heads(files, own)
    own_vocabulary, token_map = vocabulary, None
    if "token_map" in files:
        own_vocabulary, *_ = files.shape_of(f"{names[0].projection}.weight") or (vocabulary,)
        token_map = files.token_ids("token_map", own_vocabulary, vocabulary)
    heads = [_claim_head(files, head, width, own_vocabulary) for head in names]

    tree = [tuple(path) for path in config.tree or _default_tree(len(heads), config.max_verify_tree_size - 1)]
    if (depth := max(map(len, tree))) > len(heads):
        raise files.error(f"has {len(heads)} heads, but the tree has a path of {depth}")
    recorder = Recorder()
    hidden = recorder.input("hidden", width)
    graph = recorder.finish({f"logits.{index}": head(hidden) for index, head in enumerate(heads[:depth])})
    return DrafterPlan(
        build=lambda context: Medusa(context, files, graph, tree, token_map),
        weight_bytes=files.close(),
        graphs=[graph],
        taps=(FINAL_HIDDEN,),
    )


def _find_heads(files: DrafterFiles, config: MedusaConfig) -> list[_HeadNames]:
    """Name each head's tensors. Published configurations can understate the heads, so the tensors count too."""
    if "lm_heads.0.weight" in files:  # vLLM's layout.
        block, projection = "blocks.{}.layers.{}", "lm_heads.{}"
        stated_heads, stated_blocks = config.num_heads, config.num_hidden_layers
    else:
        block, projection = "{}.{}.linear", "{}.{}"
        stated_heads, stated_blocks = config.medusa_num_heads, config.medusa_num_layers
    blocks = next(index for index in itertools.count() if f"{block.format(0, index)}.weight" not in files)
    blocks = max(blocks, min(stated_blocks or 0, MAX_DEPTH))
    heads = next(head for head in itertools.count() if f"{projection.format(head, blocks)}.weight" not in files)
    heads = max(heads, min(stated_heads or 1, MAX_DEPTH))
    return [
        _HeadNames([block.format(head, index) for index in range(blocks)], projection.format(head, blocks))
        for head in range(heads)
    ]


def _claim_head(files: DrafterFiles, names: _HeadNames, width: int, vocabulary: int) -> Module:
    layers: list[Module] = []
    for name in names.blocks:
        block = ResidualBlock(width, bias=name.endswith(".linear") or f"{name}.bias" in files)
        files.claim(block.linear, name)
        layers.append(block)
    return ModuleList([*layers, files.claim(Linear(width, vocabulary), names.projection)])


def _prior(ranks: Ranks) -> float:
    """Estimate how often a path is right: a head's first choice 60% of the time, and later ones far less."""
    return math.prod(0.6 / (1 + rank) ** 2 for rank in ranks)


def _default_tree(heads: int, nodes: int) -> list[Ranks]:
    """Return the likeliest paths, and the chain of first choices for a backend that takes no trees."""
    depth = min(heads, MAX_DEPTH)
    tree: list[Ranks] = []
    frontier: list[tuple[float, Ranks]] = [(-1.0, ())]
    while frontier and len(tree) <= nodes:
        _, path = heapq.heappop(frontier)
        tree.append(path)
        if len(path) < depth:
            for rank in range(_RANKS):
                heapq.heappush(frontier, (-_prior((*path, rank)), (*path, rank)))
    return [*tree[1:], (0,) * depth]
