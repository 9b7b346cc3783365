"""Arithmetic on the reference's buffers, rounded as hardware with narrow types would round it."""

import numpy as np

import tokenplane as tp
from tokenplane_reference.kernels import ACTIVATIONS


def held(buffer):
    return buffer.handle.array


def rounded(x, dtype):
    return np.asarray(x).astype(tp.DTYPES[dtype]).astype(np.float32)


def rounded_product(x, weight, dtype, stride):
    """`x @ weight.T`, with running sums that are rounded to `dtype`."""
    total = 0
    for start in range(0, x.shape[1], stride):
        total = rounded(total + x[:, start : start + stride] @ weight[:, start : start + stride].T, dtype)
    return total


def as_integers(x, bits, group):
    groups = x.reshape(len(x), -1, group)
    steps = np.abs(groups).max(axis=2, keepdims=True) / (2 ** (bits - 1) - 1)
    return np.rint(groups / np.where(steps == 0, 1, steps)), steps


def rounded_inputs(x, matrix, bits, row=0):
    """`x` with one step for each stored group of that row of a quantised matrix."""
    format, order = matrix.spec.quantization, slice(None)
    if format.column_orders:
        order = matrix.handle.read(0, matrix.shape[0]).order[row * format.column_orders // matrix.shape[0]]
    result = np.empty_like(x)
    result[:, order] = np.multiply(*as_integers(x[:, order], bits, format.group_size)).reshape(x.shape)
    return result


class StagedExperts:
    """`Experts` as a chain of small kernels, each of which stores its result as an activation.

    A broken backend overrides one stage.
    """

    def __init__(self, k):
        self.k, self.routing, self.declared = k, k.routing, k.x.device.capabilities

    def run(self):
        k = self.k
        live = slice(None if k.live is None else held(k.live)[0])
        x, scores = self.stored(held(k.x)[live]), self.scores(self.stored(held(self.routing.logits)[live]))
        chosen = self.best(self.within_groups(self.merits(scores)), self.routing.top_k)
        weights, out = self.weights(scores, chosen), np.zeros_like(x)
        for index, expert in enumerate(k.held):
            rows, places = self.rows_of(chosen, expert)
            if len(rows):
                term = self.stored(weights[rows, places, None] * self.mlp(x[rows], index))
                out[rows] = self.computed(out[rows] + term)
        held(k.out)[live] = out

    def stored(self, x):
        return rounded(x, self.declared.activation_dtype)

    def computed(self, x):
        return rounded(x, self.declared.accumulation_dtype)

    def constant(self, buffer, absent):
        return absent if buffer is None else self.computed(held(buffer))

    def scores(self, logits):
        if self.routing.scoring == "sigmoid":
            return self.stored(ACTIVATIONS["sigmoid"](logits))
        powers = np.exp(logits - logits.max(axis=1, keepdims=True))
        return self.stored(powers / powers.sum(axis=1, keepdims=True))

    def merits(self, scores):
        return self.computed(scores + self.constant(self.routing.choice_bias, 0))

    def best(self, values, count):
        return np.argsort(-values, axis=1, kind="stable")[:, :count]

    def ranks(self, groups):
        return self.computed(np.sort(groups)[..., -2:].sum(axis=2))

    def within_groups(self, merits, dropped=-np.inf):
        size = merits.shape[1] // self.routing.groups
        kept = self.best(self.ranks(merits.reshape(len(merits), self.routing.groups, size)), self.routing.top_groups)
        return np.where((np.arange(merits.shape[1])[:, None] // size == kept[:, None]).any(axis=2), merits, dropped)

    def weights(self, scores, chosen):
        weights = np.take_along_axis(scores, chosen, axis=1)
        if self.routing.normalize:
            weights = self.stored(weights / (self.stored(weights.sum(axis=1, keepdims=True)) + np.float32(1e-20)))
        return self.stored(weights * self.constant(self.routing.scales, np.ones(scores.shape[1]))[chosen])

    def rows_of(self, chosen, expert):
        return np.nonzero(chosen == expert)

    def mlp(self, x, index):
        k = self.k
        up = self.project(x, k.up, k.up_bias, index)
        gate = None if k.gate is None else self.project(x, k.gate, k.gate_bias, index)
        return self.project(self.stored(self.hidden(gate, up)), k.down, k.down_bias, index)

    def hidden(self, gate, up):
        function, clamp = ACTIVATIONS[self.k.function], self.k.clamp
        if gate is None:
            return function(up)
        if clamp is None:
            return self.stored(function(gate)) * up
        gate, up = gate.clip(None, clamp.limit), up.clip(-clamp.limit, clamp.limit)
        return self.stored(gate * ACTIVATIONS["sigmoid"](self.stored(clamp.alpha * gate))) * self.stored(up + 1)

    def project(self, x, matrix, bias, index):
        outputs, format = matrix.shape[0] // len(self.k.held), matrix.spec.quantization
        own = slice(index * outputs, (index + 1) * outputs)
        if format and (bits := self.declared.quantized_activation_bits):
            x = rounded_inputs(x, matrix, bits, own.start)
        product = rounded_product(x, self.stored(held(matrix)[own]), self.declared.accumulation_dtype, 32)
        return self.stored(product if bias is None else self.stored(product) + self.stored(held(bias)[own]))
