"""The tokenizers and templates of trained models, against transformers."""

import pytest

from tests.engine.text.histories import HISTORIES, QUESTION
from tests.engine.text.test_published import judged_text
from tests.engine.text.test_vocabularies import assert_same
from tests.engine.text.vocabularies import Pair
from tokenplane import InvalidInputError
from tokenplane_engine.checkpoints.source import find_model
from tokenplane_engine.models.description import read_description

pytestmark = pytest.mark.slow


def folder_of(name):
    return find_model(name, check_config=read_description)


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM3-3B", "ibm-granite/granite-3.1-1b-a400m-instruct"])
def test_a_real_model_has_the_ids_and_the_prompts_of_transformers(name):
    assert_same(folder_of(name))
    pair = Pair(folder_of(name))
    compared = 0
    for history, (messages, tools, variables) in HISTORIES.items():
        if (expected := judged_text(pair, messages, tools, variables)) is not None:
            assert pair.text(messages, tools, **variables) == expected, history
            assert pair.ids(messages, tools, **variables) == pair.expected_ids(messages, tools, **variables), history
            compared += 1
    assert compared > 15


def test_the_real_model_gpt2_has_the_ids_of_transformers_and_no_template():
    folder = folder_of("openai-community/gpt2")
    assert_same(folder)
    with pytest.raises(InvalidInputError, match=r"no chat template.*--chat-template"):
        Pair(folder).text([QUESTION])
