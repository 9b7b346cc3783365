"""Multiplies every number of rows in every real format on `OtherBuild`, and prints a digest of the bits of each.

It fails if a result is outside the oracle's bounds, or if a row's bits depend on the rows that come with it.
It is a script so that an emulated Python can run it.
"""

import hashlib
import json
import math
from contextlib import closing

import attrs
import numpy as np

from tokenplane_conformance.harness.claim import Claim
from tokenplane_conformance.harness.formats import REAL_FORMATS
from tokenplane_conformance.harness.quantized import random_weight
from tokenplane_conformance.harness.quantized_kernels import linear
from tokenplane_conformance.harness.rig import Rig

MOST_ROWS = 13
"""One more than the largest tile."""
OUTPUTS, INPUTS = 35, 128


def digest_of_products(rig, name):
    format = REAL_FORMATS[name]
    weight = random_weight(rig, format, OUTPUTS, math.ceil(INPUTS / format.block_size))
    x = rig.normal(MOST_ROWS, weight.shape[1])
    kernel = linear(rig, x, weight)
    rig.run(kernel)
    together = rig.device.read(kernel.out)
    for rows in range(1, MOST_ROWS):
        fewer = attrs.evolve(kernel, x=rig.buffer(x[-rows:]), out=rig.output(rows, OUTPUTS))
        rig.device.launch(fewer)
        np.testing.assert_array_equal(rig.device.read(fewer.out), together[-rows:], f"{name}, {rows} rows")
    rig.free_all()
    return hashlib.sha256(together.tobytes()).hexdigest()[:16]


def digests(backend, **options):
    with closing(Claim(backend, options)) as claim:
        rig = Rig(claim, [0])
        return {name: digest_of_products(rig, name) for name in REAL_FORMATS}


if __name__ == "__main__":
    from other_build import OtherBuild

    print(json.dumps(digests(OtherBuild, threads=1)))
