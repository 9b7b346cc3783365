"""EAGLE-3: a one-layer decoder over the target's features, which grows a tree where it is most confident."""

import functools
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from tokenplane import Array, TokenplaneError
from tokenplane_engine.decoding.batch import BatchEntry
from tokenplane_engine.models.config import ModelConfig
from tokenplane_engine.models.decoder import layer_input
from tokenplane_engine.running.results import StepResults
from tokenplane_engine.running.shapes import SamplingMode
from tokenplane_engine.scheduling.sequence import Chunk, TokenSequence
from tokenplane_engine.scheduling.tree import DraftTree
from tokenplane_engine.speculation.config import SpeculativeConfig
from tokenplane_engine.speculation.drafter import DraftBudget, Drafter, DrafterContext, DrafterPlan, Target, steps_of
from tokenplane_engine.speculation.eagle_config import EagleConfig, parse_eagle_config
from tokenplane_engine.speculation.eagle_layer import EagleLayer, FeatureMixer, as_decoder_layer, expect_tensors
from tokenplane_engine.speculation.files import DrafterFiles


class Draft(NamedTuple):
    """A drafter's files, checked against its target."""

    files: DrafterFiles
    eagle: EagleConfig
    target_ids: Array
    weight_bytes: int

    @property
    def config(self) -> ModelConfig:
        return self.eagle.layer

    @property
    def taps(self) -> tuple[int, ...]:
        return self.eagle.taps


class Prediction(NamedTuple):
    """What the layer made of one row."""

    output: Array
    tokens: list[int]
    """The likeliest, as the target's ids. None of them if the row was not finite."""
    probabilities: list[float]


class Guess(NamedTuple):
    total: float
    """The summed log-probability of `path`."""
    path: tuple[int, ...]
    parent: int
    """Among the nodes that were run."""
    feature: Array


class Growth:
    """One sequence's tree while it grows. The nodes that are run stay in every later step, as its mask needs."""

    def __init__(self, want: DraftBudget, branches: int, root: Prediction) -> None:
        self.want, self.branches = want, branches
        self.run, self.features = DraftTree(), list[Array]()
        self.guesses = self._children(Guess(0.0, (), -1, root.output), -1, root)
        self._newest, self._expanding = list(self.guesses), list[Guess]()

    def next_chunk(self) -> Chunk | None:
        """Adds the best of the newest guesses to the nodes that are run."""
        self._expanding = sorted(self._newest, key=lambda guess: -guess.total)[: self.branches]
        if not self._expanding or len(self._expanding[0].path) == self.want.depth:
            return None
        for guess in self._expanding:
            self.run.add(guess.parent, guess.path[-1])
            self.features.append(guess.feature)
        sequence = self.want.sequence
        return Chunk(sequence, len(sequence.tokens) - 1, len(self.run), len(self._expanding), self.run)

    def expand(self, predictions: Iterator[Prediction]) -> None:
        nodes = enumerate(self._expanding, len(self.run) - len(self._expanding))
        self._newest = [child for node, guess in nodes for child in self._children(guess, node, next(predictions))]
        self.guesses += self._newest

    def best(self) -> DraftTree:
        return DraftTree(
            (guess.path for guess in sorted(self.guesses, key=lambda guess: -guess.total)), self.want.nodes
        )

    def _children(self, guess: Guess, node: int, prediction: Prediction) -> list[Guess]:
        ranked = zip(prediction.tokens[: self.branches], prediction.probabilities, strict=False)
        return [
            Guess(guess.total + math.log(max(share, 1e-30)), (*guess.path, token), node, prediction.output)
            for token, share in ranked
        ]


class Eagle3(Drafter):
    """Its position t pairs the target's feature t with token t + 1. It keeps step with the target."""

    branches = True

    def __init__(self, workshop: DrafterContext, draft: Draft, config: SpeculativeConfig) -> None:
        layer = EagleLayer(workshop, draft.files, draft.eagle)
        self._runner, self._limits = workshop.runner(layer), workshop.shapes.limits
        self._mixer = FeatureMixer(workshop, draft.files, draft.eagle)
        self._taps, self._target_ids = draft.taps, draft.target_ids
        self._temperature = 1 / draft.eagle.logit_scale
        self._size = min(config.max_draft_tree_size, self._limits.max_rows)
        self._branches = min(config.branches or 10, self._size)
        self._roots: WeakKeyDictionary[TokenSequence, Prediction] = WeakKeyDictionary()
        self.max_depth = 1 + self._size // min(2, self._branches)  # A small limit still leaves a tree.
        self.cost = 1 / workshop.target.config.layers + workshop.share_of_target(layer.head.weight)

    def room(self, want: DraftBudget) -> int:
        return max(want.nodes + 1, self._branches_for(want) * (want.depth - 1))

    def observe(
        self,
        chunks: list[Chunk],
        slots: list[BatchEntry],
        paths: Mapping[TokenSequence, list[int]],
        results: StepResults,
    ) -> None:
        """Runs the kept rows through the layer, with the target's true features."""
        own, rows = [], list[int]()
        for (sequence, start, count, _, _), slot in zip(chunks, slots, strict=True):
            rows += range(slot.first_input, slot.first_input + (1 if slot.draft else count))
            rows += (slot.first_input + 1 + node for node in paths.get(sequence, ()))
            # A beam has no next token yet. Any will do, since beams take no guesses.
            following = sequence.with_tokens([*sequence.tokens[1:], 0])
            own.append(Chunk(following, start, count, int(slot.next_prompt_token is None)))
        features = [results.exposed(layer_input(layer), 0, rows[-1] + 1)[rows] for layer in self._taps]
        predictions = self._predict(own, self._mixer.mix(features))
        for slot in slots:
            if slot.next_prompt_token is None:
                self._roots[slot.sequence] = next(predictions)

    def propose(self, wants: list[DraftBudget]) -> list[DraftTree]:
        growths = {
            want.sequence: Growth(want, self._branches_for(want), self._roots[want.sequence])
            for want in wants
            if want.sequence in self._roots
        }
        growing = list(growths.values())
        while levels := [(growth, chunk) for growth in growing if (chunk := growth.next_chunk())]:
            growing, chunks = [growth for growth, _ in levels], [chunk for _, chunk in levels]
            for step in steps_of(chunks, self._limits):
                features = np.stack([feature for growth in growing[step] for feature in growth.features])
                predictions = self._predict(chunks[step], features)
                for growth in growing[step]:
                    growth.expand(predictions)
        return [growths[want.sequence].best() if want.sequence in growths else DraftTree() for want in wants]

    def _branches_for(self, want: DraftBudget) -> int:
        if want.nodes == want.depth:
            return 1
        return min(self._branches, want.nodes, self._size // max(1, want.depth - 1))

    def _predict(self, chunks: list[Chunk], features: Array) -> Iterator[Prediction]:
        """One for each output row."""
        count = sum(chunk.outputs for chunk in chunks)
        results = self._runner.run(chunks, SamplingMode.TOP_K, [self._temperature] * count, {"feature": features})
        predictions = []
        for row, output in enumerate(results.exposed("output", 0, count) if count else ()):
            ids, probabilities = results.candidates(row)
            tokens = self._target_ids[ids[: self._branches]].tolist() if ids[0] >= 0 else []
            predictions.append(Prediction(output, tokens, probabilities))
        return iter(predictions)


def plan(config: SpeculativeConfig, target: Target) -> DrafterPlan:
    draft = read_draft(config.model, target.config)
    return DrafterPlan(
        build=functools.partial(Eagle3, draft=draft, config=config),
        weight_bytes=draft.weight_bytes,
        kv=draft.config,
        kv_tensors=as_decoder_layer(draft.files),
        taps=draft.taps,
        lookahead=1,
    )


def read_draft(source: object, target: ModelConfig) -> Draft:
    files = DrafterFiles(source, "eagle3", {"layers.0.": "midlayer."})
    try:
        eagle = parse_eagle_config(files.config, target, qk_norm="midlayer.self_attn.q_norm.weight" in files)
    except TokenplaneError as error:
        raise type(error)(f"{files.folder / 'config.json'}: {error}") from None
    own, vocabulary, draft_vocabulary = eagle.layer, target.vocab_size, eagle.vocab_size
    expect_tensors(files, eagle, target.hidden_size)
    if "embed_tokens.weight" in files or own.hidden_size != target.hidden_size:
        files.expect("embed_tokens.weight", vocabulary, own.hidden_size)
    target_ids = np.arange(vocabulary)
    if "d2t" in files or draft_vocabulary != vocabulary:
        target_ids = files.token_ids("d2t", draft_vocabulary, vocabulary, offsets=True)
    if len(np.unique(target_ids)) < len(target_ids):
        raise files.error("is damaged: d2t leads two of its tokens to one")
    for name in ("t2d", "verifier_norm.weight", "verifier_lm_head.weight"):  # Only training uses them.
        files.ignore(name)
    return Draft(files, eagle, target_ids, files.close())
