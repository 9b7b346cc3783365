"""Turns a call into the work that computes its values, now or at each replay."""

import functools

from tests.plugins.ttnn.shadow import ops
from tests.plugins.ttnn.shadow.calls import Call, parameters
from tests.plugins.ttnn.shadow.formats import BLOCK_FLOAT_BITS, rounded
from tests.plugins.ttnn.shadow.tensors import replaced
from tests.plugins.ttnn.shadow.violation import require


def prepare(device, name, given, operands, results):
    """The op's work, as a function. It holds views of memory and no tensor, as a trace holds addresses.

    `given` is the call's arguments and options, and `operands` are the tensors among them.
    """
    results = [tensor for tensor in results if tensor is not None]
    chips = range(device.get_num_devices())

    def bind(meaning, values_of):
        arguments, options = given
        wanted = parameters(meaning)
        named = {key: value for key, value in options.items() if key in wanted or key not in ops.SETTINGS}
        positional, named = replaced((arguments, named), values_of)
        if "call" in wanted:
            named["call"] = Call(device, [(values_of(tensor), tensor) for tensor in operands], results, options)
        return functools.partial(meaning, *positional, **named)

    if name in ops.COLLECTIVE:
        evaluate = bind(ops.COLLECTIVE[name], lambda tensor: tensor.shards)
        return functools.partial(_compute_together, evaluate, [_targets(results, chip) for chip in chips])

    changes, meaning = ops.IN_PLACE.get(name) or ((), ops.RETURNING[name])
    by_place = dict(enumerate(given[0])) | given[1]
    changed = [by_place[place] for place in changes if by_place.get(place) is not None]
    work = [
        (bind(meaning, functools.partial(_shard, chip)), _targets(results, chip), _targets(changed, chip))
        for chip in chips
    ]
    return functools.partial(_compute_apart, work)


def _shard(chip, tensor):
    return tensor.shards[chip]


def _targets(tensors, chip):
    return [(tensor.shards[chip], tensor.memory.dtype) for tensor in tensors]


def _compute_together(evaluate, results_by_chip):
    for computed, results in zip(evaluate(), results_by_chip, strict=True):
        _store(computed, results)


def _compute_apart(work):
    for evaluate, results, changed in work:
        _store(evaluate(), results)
        for target, dtype in changed:
            if dtype in BLOCK_FLOAT_BITS:  # A cache is large, so a meaning rounds what it writes to any other dtype.
                target[...] = rounded(target, dtype)


def _store(computed, results):
    """A result for which the meaning gives nothing keeps what its memory held."""
    if not isinstance(computed, tuple):
        computed = (computed,)
    for values, (result, dtype) in zip(computed, results, strict=False):
        if values is not None:
            require(values.shape == result.shape, f"a result has the shape {result.shape}, and not {values.shape}")
            result[...] = rounded(values, dtype)
