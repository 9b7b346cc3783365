"""Medusa: head h reads the final hidden state, and guesses the token h + 2 ahead."""

import functools
import heapq
import itertools
import math

from tokenplane import Array, Buffer, UnsupportedError, checks
from tokenplane_engine.models.decoder import FINAL_TAP
from tokenplane_engine.models.ops import Projection, RowOps
from tokenplane_engine.scheduling.tree import DraftTree
from tokenplane_engine.speculation.config import MAX_DEPTH, SpeculativeConfig
from tokenplane_engine.speculation.drafter import DraftBudget, DrafterContext, DrafterPlan, Target
from tokenplane_engine.speculation.files import DrafterFiles
from tokenplane_engine.speculation.heads import HiddenStateDrafter
from tokenplane_engine.speculation.network import Network, residual_head

_RANKS = 10  # Of each head, in the default tree.

Ranks = tuple[int, ...]
Head = tuple[list[str], str]
"""The names of its blocks, and of its vocabulary projection."""


class Medusa(HiddenStateDrafter):
    def __init__(
        self,
        workshop: DrafterContext,
        files: DrafterFiles,
        heads: list[Head],
        tree: list[Ranks],
        token_map: Array | None,
    ) -> None:
        super().__init__()
        self.max_depth = max(map(len, tree))
        self._tree = sorted(tree, key=_prior, reverse=True)
        self._token_map = token_map
        self._heads: list[tuple[list[Projection], Projection]] = [
            ([files.projection(workshop, block, "block") for block in blocks], files.projection(workshop, last, last))
            for blocks, last in heads[: self.max_depth]
        ]
        self.cost = workshop.share_of_target(self._heads[0][1].weight)
        self._network = Network(workshop, self._emit, 1 + max(map(max, tree)))

    def grow(self, wants: list[DraftBudget], hidden: Array) -> list[DraftTree]:
        trees, answers = [], self._network.run(hidden=hidden).likeliest
        for row, want in enumerate(wants):
            ids = [head[row] for head, _ in answers]
            if min(head[0] for head in ids) < 0:
                trees.append(DraftTree())
                continue
            ranked = [(head if self._token_map is None else self._token_map[head]).tolist() for head in ids]
            paths = (
                [ranked[depth][rank] for depth, rank in enumerate(ranks)]
                for ranks in self._tree
                if len(ranks) <= want.depth and max(ranks) < (len(ranked[0]) if want.nodes > want.depth else 1)
            )
            trees.append(DraftTree(paths, want.nodes))
        return trees

    def _emit(self, ops: RowOps) -> list[Buffer]:
        hidden = ops.take("hidden", self._heads[0][1].weight.shape[1])
        return [residual_head(ops, hidden, *head) for head in self._heads]


def plan(config: SpeculativeConfig, target: Target) -> DrafterPlan:
    files = DrafterFiles(config.model, "medusa", {"medusa_head.": "", "medusa_heads.": ""})
    width, vocabulary = target.config.hidden_size, target.config.vocab_size
    files.match("hidden_size", width)
    if files.config.get("original_lm_head"):
        raise UnsupportedError(f"{files.folder / 'config.json'}: original_lm_head is not supported")
    logit_scale = files.config.get("logit_scale", 1)
    if not (checks.is_number(logit_scale) and logit_scale > 0):  # Any other leaves the ranks as they are.
        raise files.error(f"needs logit_scale in config.json to be above 0, not {logit_scale!r:.40}")
    heads = _find_heads(files)
    own_vocabulary = files.expect(f"{heads[0][1]}.weight", None if "token_map" in files else vocabulary, width)[0]
    for index, (blocks, last) in enumerate(heads):
        for block in blocks:
            files.expect_linear(block, width, width, bias=block.endswith(".linear") or f"{block}.bias" in files)
        if index:
            files.expect_linear(last, own_vocabulary, width, bias=False)
    token_map = files.token_ids("token_map", own_vocabulary, vocabulary) if "token_map" in files else None
    tree = [tuple(path) for path in config.tree or _default_tree(len(heads), config.max_verify_tree_size - 1)]
    if (depth := max(map(len, tree))) > len(heads):
        raise files.error(f"has {len(heads)} heads, but the tree has a path of {depth}")
    build = functools.partial(Medusa, files=files, heads=heads, tree=tree, token_map=token_map)
    return DrafterPlan(build=build, weight_bytes=files.close(), taps=(FINAL_TAP,))


def _find_heads(files: DrafterFiles) -> list[Head]:
    """Published configurations can understate the heads, so the tensors are trusted over them."""
    if "lm_heads.0.weight" in files:  # vLLM's layout.
        keys, block, last = ("num_heads", "num_hidden_layers"), "blocks.{}.layers.{}", "lm_heads.{}"
    else:
        keys, block, last = ("medusa_num_heads", "medusa_num_layers"), "{}.{}.linear", "{}.{}"
    found = next(depth for depth in itertools.count() if f"{block.format(0, depth)}.weight" not in files)
    depth = max(found, min(files.size(keys[1], found, least=0), MAX_DEPTH))
    count = next(head for head in itertools.count() if f"{last.format(head, depth)}.weight" not in files)
    count = max(count, min(files.size(keys[0], 1), MAX_DEPTH))
    return [([block.format(head, j) for j in range(depth)], last.format(head, depth)) for head in range(count)]


def _prior(ranks: Ranks) -> float:
    """About how often a path is right: a head's first choice 60% of the time, and later ones far less."""
    return math.prod(0.6 / (1 + rank) ** 2 for rank in ranks)


def _default_tree(heads: int, nodes: int) -> list[Ranks]:
    """The likeliest paths, and the chain of first choices for a backend that takes no trees."""
    tree: list[Ranks] = []
    frontier: list[tuple[float, Ranks]] = [(-1.0, ())]
    while frontier and len(tree) <= nodes:
        tree.append(path := heapq.heappop(frontier)[1])
        for rank in range(_RANKS if len(path) < min(heads, MAX_DEPTH) else 0):
            heapq.heappush(frontier, (-_prior((*path, rank)), (*path, rank)))
    return [*tree[1:], (0,) * min(heads, MAX_DEPTH)]
