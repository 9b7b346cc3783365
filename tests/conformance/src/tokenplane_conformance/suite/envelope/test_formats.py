import pytest

from tokenplane_conformance.envelope.formats import try_random_formats, try_real_format
from tokenplane_conformance.harness.formats import REAL_FORMATS, each_feature


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=getattr(pytest.mark, format.feature)) for name, format in REAL_FORMATS.items()]
)
def test_a_format_of_real_files(rig, name):
    try_real_format(rig, REAL_FORMATS[name])


@each_feature
def test_random_formats(rig, feature):
    try_random_formats(rig, feature)
