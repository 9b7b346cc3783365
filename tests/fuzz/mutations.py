"""One seeded fault at a time in a file, and what must hold of whatever then reads it."""

import collections
import contextlib
import json
import random
import tracemalloc

from tokenplane import TokenplaneError

MOST_BYTES = 128 << 20
"""The files are a few hundred kilobytes, so no honest reading of them comes near this."""
_VALUES = [
    None, True, False, 0, 1, -1, 2, 3, 4096, 10**6, 2**31 - 1, 2**31, 2**63, 10**400, 0.0, 0.5, -1.5, 1e-320, 1e308,
    float("nan"), float("inf"), "", " ", "7", "true", "../x", "/", "(", "a\nb", "\0", "\ud800", "x" * 5000,
    [], [[]], [None], [0], [-1, 2**40], ["x"], [1.5, "x"], [{}], {}, {"": None}, {"content": 1}, {"type": []},
]  # fmt: skip


def _places(value):
    """Each (container, key), with at most a few from a long container."""
    keys = list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for key in keys[:: 1 if len(keys) < 60 else len(keys) // 3]:
        yield value, key
        yield from _places(value[key])


def mutate_value(rng, document, more_keys=()):
    """Changes a JSON object in place. `more_keys` are ones that the reader knows and the object lacks."""
    container, key = rng.choice([*_places(document), *((document, key) for key in more_keys)])
    old = container.get(key) if isinstance(container, dict) else container[key]
    near = [old * 2, old + 1, old - 1, float(old), str(old)] if type(old) is int else [[old], old]
    container[key] = rng.choice(near if rng.random() < 0.2 else _VALUES)
    if rng.random() < 0.1:
        del container[key]
        return f"{key!r} is removed"
    return f"{key!r} is {container[key]!r:.40}"


def mutate_bytes(rng, data, within=None):
    at = rng.randrange(min(len(data), within or len(data)))
    changed = rng.choice(
        [data[:at], data[:at] + rng.randbytes(1) + data[at + 1 :], data[:at] + b"[" * 5000 + data[at:]]
    )
    return changed, f"bytes from {at} are changed"


def mutate_json(rng, data, more_keys=()):
    if rng.random() < 0.08:
        return mutate_bytes(rng, data)
    what = mutate_value(rng, document := json.loads(data), more_keys)
    return json.dumps(document).encode(), what


def mutate_tensors(rng, data, more_keys=()):
    """The header alone: other weights are no fault."""
    end = 8 + int.from_bytes(data[:8], "little")
    if rng.random() < 0.2:
        return mutate_bytes(rng, data, rng.choice([8, end]))
    header = json.loads(data[8:end])
    name = rng.choice([name for name in header if name != "__metadata__"])
    entry, what = header[name], f"{name} has another shape, dtype or name"
    size = entry["data_offsets"][1] - entry["data_offsets"][0]
    if (kind := rng.randrange(5)) == 0:
        what = mutate_value(rng, header)
    elif kind == 1:  # These keep the number of bytes, so that the format's own check passes.
        entry["shape"] = rng.choice([entry["shape"][::-1], [1, *entry["shape"]], [*entry["shape"], 1]])
    elif kind == 2:
        entry["dtype"], width = rng.choice([("U8", 1), ("BOOL", 1), ("F8_E4M3", 1), ("I16", 2), ("I32", 4), ("F64", 8)])
        entry["shape"] = [*entry["shape"][:-1], entry["shape"][-1] * 4 // width] if width > 2 else [size // width]
    elif kind == 3:
        header[rng.choice(["", "other", f"{name}.scales", "lm_head.bias"])] = header.pop(name)
    else:
        empty = {"dtype": entry["dtype"], "shape": rng.choice([[0], [2**40, 0], [0, 2**40]]), "data_offsets": [0, 0]}
        header["other"], header[name] = entry, empty
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data[end:], what


def fuzz(path, use, count, *, more_keys=(), mutate=None):
    """`use` must work or refuse with a short, clear error, and within little memory. Returns how often it did each."""
    rng, sound = random.Random(f"{path.name} {count}"), path.read_bytes()
    mutate = mutate or (mutate_tensors if path.suffix == ".safetensors" else mutate_json)
    outcomes, faults = collections.Counter(), {}
    use()
    with contextlib.ExitStack() as stack:
        stack.callback(path.write_bytes, sound)
        stack.callback(tracemalloc.stop)
        tracemalloc.start()
        for _ in range(count):
            data, what = mutate(rng, sound, more_keys)
            path.write_bytes(data)
            tracemalloc.reset_peak()
            try:
                use()
                outcomes["worked"] += 1
            except TokenplaneError as error:
                outcomes["refused"] += 1
                if len(str(error)) > 1000 or " failed: " in str(error):
                    faults[what] = f"an unclear error: {error!r:.200}"
            except BaseException as error:  # A panic in a library's Rust is no Exception.
                if isinstance(error, KeyboardInterrupt) or type(error).__name__ == "Failed":
                    raise
                faults[what] = f"{error!r:.200}"
            if (peak := tracemalloc.get_traced_memory()[1]) > MOST_BYTES:
                faults[what] = f"{peak >> 20} MiB were taken"
    assert not faults, "\n".join(f"{path.name}: {what}: {fault}" for what, fault in faults.items())
    return outcomes
