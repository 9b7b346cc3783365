import pytest

from tests.engine.frontends.translated.prompts import SHOWS_ALL
from tests.support.replies import Speaker


@pytest.fixture(scope="package")
def speaker(tmp_path_factory):
    """A scripted model with no server, whose prompt spells out all that its template is given."""
    speaker = Speaker(tmp_path_factory.mktemp("model"), SHOWS_ALL)
    with speaker.service:
        yield speaker
