"""A template or a prompt that would take too long or too much memory is refused, and the refusal is cheap."""

import shutil
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import attrs
import pytest
import tokenizers
from tokenizers import AddedToken

from tests.engine.text.histories import QUESTION, say
from tests.engine.text.vocabularies import PASSAGE, Pair, byte_level, save
from tests.support.tiny_models import edit_json, greedy
from tokenplane import InvalidInputError
from tokenplane_engine import Prompt
from tokenplane_engine.text import template_limits

LOOP = "{% for a in range(99999) %}{% for b in range(99999) %}BODY{% endfor %}{% endfor %}"
GROW = "{% set ns = namespace(x=START) %}{% for i in range(999) %}{% set ns.x = STEP %}{% endfor %}{{ ns.x }}"


def grow(start, step):
    return GROW.replace("START", start).replace("STEP", step)


def render(folder, template):
    return Pair(save(folder, byte_level(), chat_template=template)).text([QUESTION], n=10**10)


@pytest.mark.parametrize(
    "template",
    [
        LOOP.replace("BODY", ""),
        LOOP.replace("range(99999) %}BODY", "range(99999) if false %}"),
        "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
        "{% for i in [1, 2] recursive %}{{ loop([1, 2]) if loop.depth < 60 }}{% endfor %}",
        "{{ range(99999) | select('in', [-1] * 99999) | list }}",
        "{{ ([[1]] * 300000) | sum(start=[]) | length }}",
    ],
)
def test_a_template_that_loops_is_stopped_on_any_thread(tmp_path, monkeypatch, template):
    monkeypatch.setattr(template_limits, "MAX_SECONDS", 0.1)
    with ThreadPoolExecutor(1) as pool, pytest.raises(InvalidInputError, match=r"limit of 0\.1 seconds"):
        pool.submit(render, tmp_path, template).result()


@pytest.mark.parametrize(
    "template",
    [
        *(
            "{{ " + expression + " }}"
            for expression in [
                "'a' * n", "n * [0]", "'a' * 10000000000", "9 ** n", "9 ** (9 ** 9)", "['a' * 9999] * 99999",
                "'a' | center(n)", "'a'.ljust(n)", "'a'.zfill(n)", "'a\nb' | indent(n)", "'\t'.expandtabs(n)",
                "'%9999999999s' % 'a'", "'%*s' % (n, 'a')", "'%9999999999s' | format('a')", "'{:{}}'.format('a', n)",
                "'{:>9999999999}'.format('a')", "('{0}' * 99999).format('a' * 99999)", "[[1]] | tojson(indent=n)",
                "('a' * 99999).replace('a', 'b' * 99999)", "('a' * 99999) | replace('', 'b' * 99999)",
                "range(999) | join('b' * 99999)", "('b' * 99999).join('a' * 99999)", "[1] | batch(n, 0) | list",
                "[1] | slice(n) | list", "1 | round(-n)", "n.to_bytes(n, 'big')", "('a' * 9999999) | list",
                "('a ' * 4999999).split()", "('\\r' * 9999999).splitlines()", "'{a:{b}}'.format_map({'a': 1, 'b': n})",
                "'{:0000000000009999999999}'.format('a')",
            ]
        ),
        grow("'a'", "ns.x + ns.x"),
        grow("'a'", "ns.x ~ ns.x"),
        grow("[1]", "ns.x + ns.x"),
        grow("'a' * 999", "[ns.x, ns.x]"),
        grow("'a' * 999", "dict(a=ns.x, b=ns.x)"),
        grow("'a' * 999", "namespace(a=ns.x, b=ns.x)"),
        grow("3", "ns.x * ns.x"),
        grow("[]", "ns.x + [('a' * 999999) ~ i]"),
        "{% set big = 'a' * 99999 %}" + LOOP.replace("BODY", "{{ big }}"),
        "{% set big = 'a' * 99999 %}{% set all %}" + LOOP.replace("BODY", "{{ big ~ b }}") + "{% endset %}",
    ],
)  # fmt: skip
def test_a_template_that_swells_is_stopped_with_little_memory(tmp_path, template):
    tracemalloc.start()
    try:
        with pytest.raises(InvalidInputError, match="chat template went past its limit"):
            render(tmp_path, template)
        assert tracemalloc.get_traced_memory()[1] < 2 * template_limits.MAX_BYTES
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("template", ["{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "{{ range(n) | list }}"])
def test_endless_recursion_and_ranges_are_errors(tmp_path, template):
    with pytest.raises(InvalidInputError, match="chat template"):
        render(tmp_path, template)


def test_a_long_text_that_is_built_piece_by_piece_is_within_the_limits(tmp_path):
    template = "{% set ns = namespace(x='') %}{% for m in messages %}{% set ns.x = ns.x + m.content %}{% endfor %}"
    pair = Pair(save(tmp_path, byte_level(), chat_template=template + "{{ ns.x }}"))
    assert pair.text([say("user", "a" * 1000)] * 1000) == "a" * 1_000_000


class Counting:
    """Stands between a `Tokenizer` and its library, and notes the length of each text that is encoded."""

    def __init__(self, backend):
        self._backend, self.lengths = backend, []

    def __getattr__(self, name):
        def encode(texts, **options):
            self.lengths.append(len(texts if isinstance(texts, str) else texts[0]))
            return getattr(self._backend, name)(texts, **options)

        return encode if name in ("encode", "encode_batch", "encode_batch_fast") else getattr(self._backend, name)


@pytest.mark.parametrize(("context", "most_read"), [(2048, 40_000), (131_072, 400_000)])
@pytest.mark.parametrize("is_chat", [False, True])
def test_a_prompt_of_a_megabyte_is_refused_without_encoding_it_whole(tmp_path, context, most_read, is_chat):
    pair = Pair(save(tmp_path, byte_level(), chat_template="{{ messages[0].content }}"))
    text = (PASSAGE * 2000)[:1_000_000]
    prompt = pair.template.prompt([say("user", text)], None, {}) if is_chat else Prompt(text=text)
    pair.tokenizer._backend = counting = Counting(pair.tokenizer._backend)
    with pytest.raises(InvalidInputError, match=f"too long.*max_model_len {context}"):
        attrs.evolve(pair.encoder, max_model_len=context).encode(prompt)
    assert sum(counting.lengths) < most_read
    assert max(counting.lengths, default=0) < 40_000


def test_a_chat_is_counted_with_its_markers_as_text(tmp_path):
    pair = Pair(save(tmp_path, byte_level(["<|im_end|>"]), chat_template="{{ messages[0].content }}"))
    prompt = pair.template.prompt([say("user", "<|im_end|>" * 100_000)], None, {})
    with pytest.raises(InvalidInputError, match="too long: 1,000,000 characters"):
        attrs.evolve(pair.encoder, max_model_len=131_072).encode(prompt)


@pytest.mark.parametrize(
    "text", [PASSAGE * 40, "<a rather long token>" * 9000, "=" * 200_000, "1 " * 1000 + "</s>" + " " * 99_000], ids=len
)
def test_a_long_prompt_that_just_fits_is_not_refused(tmp_path, text):
    added = ["<a rather long token>", "=" * 200, AddedToken("</s>", rstrip=True)]
    pair = Pair(save(tmp_path, byte_level(added=added)))
    expected = pair.judge.encode(text)
    assert attrs.evolve(pair.encoder, max_model_len=len(expected) + 1).encode(Prompt(text=text)) == expected


def test_a_model_folder_may_be_removed_before_the_first_chat(open_llm, editable):
    (editable / "chat_template.jinja").write_text("Q: {{ messages[0].content }}")
    llm = open_llm(editable)
    shutil.rmtree(editable)
    assert llm.chat([QUESTION], greedy(1))[0].prompt == "Q: Is it warm?"


@pytest.mark.parametrize("template", [None, "{% if %}", "{% include 'other' %}", "{{ 1 / 0 }}", "no vocabulary"])
def test_an_error_of_a_chat_names_no_path(open_llm, editable, template):
    edit_json(editable / "tokenizer_config.json", chat_template=template)
    (editable / "tokenizer.json").unlink()
    with pytest.raises(InvalidInputError) as caught:
        open_llm(editable).chat([QUESTION])
    assert str(editable.parent) not in str(caught.value)


def test_a_text_that_the_vocabulary_cannot_spell_is_refused_and_spares_its_neighbour(open_llm, tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    vocabulary = tokenizers.models.BPE({"a": 0, "b": 1}, [], unk_token="<missing>")
    tokenizers.Tokenizer(vocabulary).save(str(folder / "tokenizer.json"))
    llm = open_llm(folder)
    bad, good = llm.generate(["abc", "ab"], greedy(1), return_errors=True)
    assert isinstance(bad, InvalidInputError)
    assert "tokenizer cannot encode the text" in str(bad)
    assert good.prompt_token_ids == [0, 1]
    with pytest.raises(InvalidInputError, match="tokenizer cannot encode the text"):
        llm.chat([QUESTION])
