from contextlib import closing

import pytest

from tokenplane_conformance.harness.claim import Claim
from tokenplane_conformance.harness.rig import Rig


@pytest.fixture
def rig():
    with closing(Claim("reference", {})) as claim:
        yield Rig(claim, [0])
