"""Kernels with a value that no version of the contract has, for testing that a plugin declines them by itself.

Core would never offer these, so they go straight to the plugin's `supports`.
"""

import numpy as np

from tests.support.fake_backends import paged_batch, put
from tokenplane import PageTableUse, Purpose, kernels


def wrongly_accepted(device):
    """The names of the cases that the backend accepts once the value is unknown. It must accept each until then."""
    dtype, kv_dtype = device.capabilities.activation_dtype, device.capabilities.kv_dtypes[0]
    x, up, out = (put(device, np.zeros((1, 64)), dtype=dtype) for _ in range(3))
    keys, values = (put(device, np.zeros((8, 1, 32, 64)), Purpose.PAGED_KV, kv_dtype) for _ in range(2))
    batch = paged_batch(device, [0], [0, 1], [[0] * 8], PageTableUse.DECODE, 8, 32)
    pages = {"key_cache": keys, "value_cache": values, "batch": batch}
    activation = kernels.Activation(x=x, function="silu", out=out)
    write = kernels.KVWrite(keys=x, values=up, **pages)
    attention = kernels.PagedAttention(queries=x, out=out, scale=1, **pages)
    cases = {
        "activation function": (activation, activation, "function", "tanh"),
        "activation dtype": (activation, x.spec, "dtype", "float8"),
        "cache dtype": (write, keys.spec, "dtype", "float8"),
        "table use of a write": (write, batch, "use", "verify"),
        "table use of attention": (attention, batch, "use", "verify"),
    }
    gated = kernels.GatedActivation(activation=activation, multiply=kernels.Multiply(x=out, y=up, out=out))
    if device.backend.supports(gated):
        cases["function of a fused kernel"] = (gated, activation, "function", "tanh")
    if experts := _accepted_experts(device, x, out):
        cases["function of experts"] = (experts, experts, "function", "tanh")
        cases["scoring of a router"] = (experts, experts.routing, "scoring", "softplus")

    accepted = []
    for name, (kernel, owner, field, unknown) in cases.items():
        assert device.backend.supports(kernel), name
        known = getattr(owner, field)
        object.__setattr__(owner, field, unknown)  # The value's own checks would refuse it.
        if device.backend.supports(kernel):
            accepted.append(name)
        object.__setattr__(owner, field, known)
    return accepted


def _accepted_experts(device, x, out):
    """None if the backend does not run a plain mixture."""
    dtype = device.capabilities.weight_dtypes[0]
    gate, up, down = (put(device, np.zeros((128, 64)), Purpose.WEIGHT, dtype) for _ in range(3))
    routing = kernels.Routing(logits=put(device, np.zeros((1, 2)), dtype=x.dtype), top_k=1)
    experts = kernels.Experts(x=x, routing=routing, gate=gate, up=up, down=down, out=out)
    return experts if device.supports(experts) else None
