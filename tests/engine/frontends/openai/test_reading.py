"""Replies as models really write them, read without a model. Each is read the same however it is cut into pieces."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.engine.frontends.openai.readers import BROKEN, PROPERTIES, new_reader, read, read_pieces
from tests.support.replies import MARKERS, SIGNS, written_calls, xml
from tokenplane_engine.frontends.openai.parsing.content_stops import ContentStops
from tokenplane_engine.frontends.openai.parsing.cursor import Cursor

F, G = '{"name": "f", "arguments": {"text": "</tool_call>é"}}', '{"name": "g", "arguments": {}}'
BOTH = [("f", {"text": "</tool_call>é"}), ("g", {})]
ONLY_G = BOTH[1:]
COUNT = [("f", {"count": 1})]
A_AND_COUNT = [("f", {"text": "a", "count": 1})]
SCHEMA = json.dumps({"type": "object", "properties": PROPERTIES})


def hermes(text):
    return f"<tool_call>\n{text}\n</tool_call>"


def with_arguments(text):
    return hermes(f'{{"name": "f", "arguments": {text}}}')


CALLS = {
    "two calls": ("hermes", f"{hermes(F)}\n{hermes(G)}\n", BOTH),
    "no closer": ("hermes", f"<tool_call>{F}\n<tool_call>{G}", BOTH),
    "no opener": ("hermes", f"{F}\n</tool_call>", BOTH[:1]),
    "no marker": ("hermes", f"\n{F}\n{G}", BOTH),
    "doubled markers": ("hermes", hermes(hermes(G)), ONLY_G),
    "an opener as the closer": ("hermes", f"<tool_call>{F}<tool_call>{G}</tool_call>", BOTH),
    "two in one marker": ("hermes", hermes(f"{F}\n{G}"), BOTH),
    "a list": ("hermes", hermes(f"[{F}, {G}]"), BOTH),
    "a fence inside": ("hermes", hermes(f"```json\n{G}\n```"), ONLY_G),
    "a fence outside": ("hermes", f"```xml\n{hermes(G)}\n```", ONLY_G),
    "a fence only": ("hermes", f"```json\n{G}\n```", ONLY_G),
    "another tag": ("hermes", f"<tools>\n{G}\n</tools>", ONLY_G),
    "arguments in a string": ("hermes", with_arguments(json.dumps(' {"count": 1}')), COUNT),
    "the same, not escaped": ("hermes", with_arguments('"{"count": 1}"'), COUNT),
    "null arguments": ("hermes", with_arguments("null"), [("f", {})]),
    "no arguments": ("hermes", hermes('{"name": "g", "type": "function"}'), ONLY_G),
    "arguments first": ("hermes", hermes('{"arguments": {"count": 1}, "name": "f"}'), COUNT),
    "other keys": ("hermes", hermes('{"id": 3, "tool": "f", "args": {"count": 1}, "why": [1]}'), COUNT),
    "beside the name": ("hermes", hermes('{"name": "f", "count": 1}'), COUNT),
    "the name as key": ("hermes", hermes('{"f": {"count": 1}}'), COUNT),
    "OpenAI's shape": ("hermes", hermes(f'{{"function": {G}, "type": "function"}}'), ONLY_G),
    "OpenAI's list": ("hermes", hermes(f'{{"tool_calls": [{F}, {G}]}}'), BOTH),
    "a namespace": ("hermes", hermes(G.replace('"g"', '"functions.g"')), ONLY_G),
    "an unknown name": ("hermes", hermes(G.replace('"g"', '"h"')), [("h", {})]),
    "a brace too few": ("hermes", hermes('{"name": "f", "arguments": {"count": 1}'), COUNT),
    "two braces too few": ("hermes", hermes('{"name": "f", "arguments": {"count": 1'), COUNT),
    "a brace too many": ("hermes", with_arguments('{"count": 1}}'), COUNT),
    "closed too early": ("hermes", with_arguments('{"text": "a"}, "count": 1}'), A_AND_COUNT),
    "closed at once": ("hermes", with_arguments('{}, "count": 1'), COUNT),
    "closed after the name": ("hermes", hermes('{"name": "f"}, "arguments": {"count": 1}}'), COUNT),
    "two objects": ("hermes", hermes('{"name": "f"}\n{"count": 1}'), COUNT),
    "doubled braces": ("hermes", with_arguments('{{"count": 1}}'), COUNT),
    "no first brace": ("hermes", hermes('"name": "f", "arguments": {"count": 1}}'), COUNT),
    "two in one object": ("hermes", hermes(f"{F[:-1]}, {G[1:]}"), BOTH),
    "its name twice": ("hermes", with_arguments('{"count": 1}, "name": "f"'), COUNT),
    "an opener at the end": ("hermes", f"<tool_call>\n{G}\n<tool_call>\n", ONLY_G),
    "empty parameters first": ("hermes", hermes('{"name": "f", "parameters": {}, "arguments": {"count": 1}}'), COUNT),
    "args and kwargs": ("hermes", hermes('{"name": "f", "args": [], "kwargs": {"count": 1}}'), COUNT),
    "the schema first": ("hermes", hermes(f'{{"name": "f", "parameters": {SCHEMA}, "arguments": {{"count": 1}}}}'),
                         COUNT),
    "the schema last": ("hermes", with_arguments(f'{{"count": 1}}, "parameters": {SCHEMA}'), COUNT),
    "the arguments twice": ("hermes", with_arguments('{"count": 1}, "arguments": {"count": 1}'), COUNT),
    "two sets of arguments": ("hermes", with_arguments('{"count": 1}, "arguments": {"count": 2}'), [("f", BROKEN)]),
    "brackets that are no tuple": ("hermes", with_arguments('{"count": (1)}'), [("f", BROKEN)]),
    "Python": ("hermes", hermes(str({"name": "f", "arguments": {"items": [True, None, ("a'\"\x07",)]}})),
               [("f", {"items": [True, None, ["a'\"\x07"]]})]),
    "JavaScript": ("hermes", hermes('{name: "f", arguments: {count:1,},}'), COUNT),
    "a raw line break": ("hermes", with_arguments('{"text": "a\nb"}'), [("f", {"text": "a\nb"})]),
    "a bare backslash": ("hermes", with_arguments(r'{"text": "\d+ \users"}'), [("f", {"text": r"\d+ \users"})]),
    "surrogates": ("hermes", with_arguments(r'{"text": "\ud83d\ude42\ud83d"}'), [("f", {"text": "🙂\ud83d"})]),
    "a path with two readings": ("hermes", with_arguments(r'{"text": "C:\data\new"}'), [("f", BROKEN)]),
    "bare quotes": ("hermes", with_arguments('{"text": "a "b" c"}') + hermes(G), [("f", BROKEN), ("g", {})]),
    "NaN": ("hermes", with_arguments('{"count": NaN, }'), [("f", BROKEN)]),
    "ended in a string": ("hermes", '<tool_call>{"name": "f", "arguments": {"text": "a', [("f", BROKEN)]),
    "XML from a JSON model": ("hermes", xml("f", count=1), COUNT),
    "JSON from an XML model": ("xml", hermes(G), ONLY_G),
    "XML": ("xml", f"{xml('f', text='</tool_call>é')}\n{xml('g')}", BOTH),
    "XML on one line": ("xml", "<tool_call><function=f><parameter=count>1</parameter></function></tool_call>", COUNT),
    "XML with CRLF": ("xml", xml("f", text="a").replace("\n", "\r\n"), [("f", {"text": "a"})]),
    "XML with no opener": ("xml", xml("f", count=1).removeprefix("<tool_call>"), COUNT),
    "XML in a fence": ("xml", "```xml\n<function=f>\n<parameter=count>\n1\n</parameter>\n</function>\n```", COUNT),
    "XML with no closer": ("xml", xml("f", count=1).removesuffix("</tool_call>"), COUNT),
    "no </function>": ("xml", (xml("f", count=1) + xml("g")).replace("</function>", ""), COUNT + ONLY_G),
    "no closer of either": ("xml", "<tool_call><function=f><parameter=count>\n1\n</parameter>", COUNT),
    "no closer at all": ("xml", "<tool_call><function=f><parameter=count>\n1\n", COUNT),
    "ended in a value": ("xml", "<tool_call><function=f><parameter=text>\n/tmp/a", [("f", BROKEN)]),
    "no </parameter>": ("xml", xml("f", text="a", count=1).replace("</parameter>\n", ""), A_AND_COUNT),
    "two </parameter>": ("xml", xml("f", count=1).replace("</parameter>\n", "</parameter>\n" * 2), COUNT),
    "text between tags": ("xml", xml("f", text="a").replace("</function>", "Oops\n</function>"), [("f", BROKEN)]),
    "and then a call": ("xml", xml("f", text="a").replace("</function>", "Oops") + xml("g"), [("f", BROKEN), *ONLY_G]),
    "a remark first": ("xml", xml("f", count=1).replace("=f>", "=f>\nHere goes."), COUNT),
    "a remark between": ("xml", xml("f", text="a", count=1).replace("<parameter=c", "And\n<parameter=c"), A_AND_COUNT),
    "a tag between": ("xml", xml("f", text="a", count=1).replace("<parameter=c", "<b>\n<parameter=c"), [("f", BROKEN)]),
    "spaces in a tag": ("xml", xml("f", text="a", count=1).replace("<parameter=", "< parameter = "), A_AND_COUNT),
    "= for >": ("xml", xml("f", text="a", count=1).replace("text>\n", "text=").replace("t>\n", "t: "), A_AND_COUNT),
    "= and >": ("xml", xml("f", count=1).replace("count>\n1", "count=1>"), [("f", BROKEN)]),
    "a value for a key": ("xml", xml("f", text="a").replace("text>\na", "\nls -l"), [("f", BROKEN)]),
    "an empty element": ("xml", "<tool_call><function=g/></tool_call>", ONLY_G),
    "only the first tags": ("xml", "<tool_call>\n<function=g>\n<tool_call>\n<function=g>\n", ONLY_G * 2),
    "no >": ("xml", xml("f", count=1).replace("=f>", "=f"), COUNT),
    "attributes": ("xml", xml('"f"', count=1).replace("n=", "n name=").replace("r=count", 'r name="count"'), COUNT),
    "two functions": ("xml", (xml("f", count=1) + xml("g")).replace("</tool_call><tool_call>", ""), COUNT + ONLY_G),
    "an unknown parameter": ("xml", xml("f", count=1, more='[1, "a"]'), [("f", {"count": 1, "more": [1, "a"]})]),
    "an unknown function": ("xml", xml("h", city="Oslo"), [("h", {"city": "Oslo"})]),
    "Nemotron": ("nemotron-2", f"<TOOLCALL>[{F}, {G}]</TOOLCALL>", BOTH),
    "its prompt's braces": ("nemotron-2", f"<TOOLCALL>[{{{F}}}, {{{G}}}]</TOOLCALL>", BOTH),
    "no list": ("nemotron-2", f"<TOOLCALL>{G}", ONLY_G),
    "Mistral": ("mistral", f"[TOOL_CALLS] [{F}, {G}]", BOTH),
    "a list with no marker": ("mistral", f"[{F}, {G}]", BOTH),
    "Mistral 3": ("mistral-3", '[TOOL_CALLS]f[ARGS]{"count": 1}[TOOL_CALLS]g[CALL_ID]abc123def[ARGS]', COUNT + ONLY_G),
    "no [ARGS]": ("mistral-3", '[TOOL_CALLS]f{"count": 1}', COUNT),
    "no [TOOL_CALLS]": ("mistral-3", 'f[ARGS]{"count": 1}', COUNT),
    "the older list": ("mistral-3", f"[TOOL_CALLS][{F}, {G}]", BOTH),
    "Llama": ("llama", f" {F} ; {G}".replace("arguments", "parameters"), BOTH),
    "python_tag": ("llama", '<|python_tag|>{"type": "function", "name": "f", "parameters": {"count": 1}}', COUNT),
    "a built-in tool": ("llama", "<|python_tag|>f.call(count=1)", COUNT),
    "a Python list": ("llama", "[f(count=1), g()]", COUNT + ONLY_G),
    "Llama's function tag": ("llama", '<function=f>{"count": 1}</function>', COUNT),
}  # fmt: skip


@pytest.mark.parametrize(("family", "reply", "calls"), CALLS.values(), ids=CALLS)
def test_a_call_is_read_in_spite_of_a_slip(family, reply, calls):
    assert read(family, reply) == ("", "", calls)


@pytest.mark.parametrize(
    ("inside", "outside", "expected"),
    [
        ({"count": 1}, {"name": "Ann", "type": "cat"}, {"count": 1, "name": "Ann", "type": "cat"}),
        ({"count": 1}, {"name": "f", "type": "function", "id": "abc123def"}, {"count": 1}),
        ({"name": "Ann"}, {"name": "Bob"}, {"name": "Ann"}),
    ],
)
def test_an_argument_left_outside_may_be_named_like_a_key_of_the_call(inside, outside, expected):
    reply = with_arguments(f"{json.dumps(inside)}, {json.dumps(outside)[1:-1]}")
    properties = {key: {} for key in ("count", "name", "type", "id")}
    assert read("hermes", reply, properties=properties) == ("", "", [("f", expected)])


@pytest.mark.parametrize(
    ("family", "reply"),
    [
        ("hermes", " a < b <thin <tool_cal "),
        ("hermes", "The tag <tool_call> opens a call (of a tool), and </tool_call> ends it."),
        ("hermes", f"For example:\n```json\n{G}\n```"),
        ("hermes", 'x <tool_call>{"name": "f", "argu'),
        ("hermes", with_arguments("{not JSON}")),
        ("hermes", '<tool_call>{"arguments": {"items": ' + "[" * 3000),
        ("xml", "Write <function=f> to call it."),
        ("mistral", "[TOOL_CALLS][]"),
        ("llama", ' {"name": "f", "age": 3} '),
        ("llama", '{"name": "Ann", "parameters": {}}'),
        ("llama", '{"name": "f", "description": "A definition", "parameters": {}}'),
        ("llama", "f(count=1) is a call, and [1, 2] is a list."),
    ],
    ids=range(12),
)
def test_what_is_no_call_stays_content(family, reply):
    assert read(family, reply) == ("", reply, [])


@pytest.mark.parametrize(
    ("family", "reply", "expected"),
    [
        ("hermes", "\n<think>\n a </b> \n</think>\n\nx <think> ", ("a </b>", "x <think> ", [])),
        ("hermes", "<think><think>a</think>\n</think>b", ("a", "b", [])),
        ("hermes", "</think>\nb", ("", "b", [])),
        ("hermes", "<think>cut short </thi", ("cut short </thi", "", [])),
        ("hermes", f"Well \n{hermes(G)} Done.", ("", "Well Done.", ONLY_G)),
        ("hermes", f"```py\nx\n```\n{hermes(G)}", ("", "```py\nx\n```", ONLY_G)),
        ("hermes", f"Well\n{G}\n</tool_call>", ("", "Well", ONLY_G)),
        ("hermes", f'<tool_call>{{"oops {hermes(G)}', ("", '<tool_call>{"oops', ONLY_G)),
        ("hermes", f"<think>I use <tool_call> tags.</think>{hermes(G)}", ("I use <tool_call> tags.", "", ONLY_G)),
        ("hermes", f"<think>a\n{hermes(F)}\n{hermes(G)}", ("a", "", BOTH)),
        ("hermes", f"<think>a\n{hermes(G)}\n</think>\n", ("a", "", ONLY_G)),
        ("hermes", f"<think>{hermes(F)} No.</think>b", (f"{hermes(F)} No.", "b", [])),
        ("hermes", f"<think>{hermes(G)}</think>{hermes(G)}", (hermes(G), "", ONLY_G)),
        ("hermes", f"<think>{hermes(G)} Done.", (f"{hermes(G)} Done.", "", ONLY_G)),
        ("hermes", f"<tool_call>Calling: {G}</tool_call>", ("", "<tool_call>Calling:", ONLY_G)),
        ("xml", "Well\n<function=g>\n</function>\n</tool_call>", ("", "Well", ONLY_G)),
        ("mistral-3", "[THINK]a[/THINK]b[TOOL_CALLS]g[ARGS]{}c", ("a", "bc", ONLY_G)),
        ("mistral-3", "a[THINK]b[/THINK]c", ("b", "ac", [])),
        ("llama", f"Here: {F}; {G} Is that all?", ("", "Here: Is that all?", BOTH)),
        ("llama", "<|python_tag|>import this", ("", "import this", [])),
        ("olmo", "Hm.</think>So<function_calls>g()</function_calls>", ("", "Hm.</think>So", ONLY_G)),
        ("glm", "\n<think>a</think>\nb\n<tool_call>g\n</tool_call>", ("a", "b", ONLY_G)),
        ("glm-4", "\nSee g\n{} here.<|assistant|>g\n{}", ("", "\nSee g\n{} here.", ONLY_G)),
        ("granite", f"<tool_call>[{G}]", ("", "", ONLY_G)),
    ],
    ids=range(24),
)
def test_reasoning_and_content_come_apart_from_calls(family, reply, expected):
    assert read(family, reply) == expected


@pytest.mark.parametrize(
    ("family", "reply", "arguments"),
    [
        ("glm", "<arg_key>text</arg_key><arg_value> 7\n</arg_value></tool_call>", {"text": " 7\n"}),
        ("glm", "<arg_key>count</arg_key><arg_value>7</arg_value>", {"count": 7}),
        ("glm", "<arg_key>text</arg_key><arg_value>a</arg_value>b</arg_value></tool_call>", {"text": "a</arg_value>b"}),
        ("glm", "<arg_key>text</arg_key><arg_value>a", BROKEN),
        ("gemma", '{text:<|"|>"C:\\new",}<|"|>}<tool_call|>', {"text": '"C:\\new",}'}),
        ("gemma", '{first name:"a",$top:[None,1.5]}<tool_call|>', {"first name": "a", "$top": [None, 1.5]}),
        ("gemma", '{text:<|"|>a}<tool_call|>', BROKEN),
        ("olmo", "(text='a', items=[True, None])</function_calls>", {"text": "a", "items": [True, None]}),
    ],
)
def test_values_are_read_in_the_notation_of_their_family(family, reply, arguments):
    start = {"glm": "<tool_call>f", "gemma": "<|tool_call>call:f", "olmo": "<function_calls>f"}[family]
    assert read(family, start + reply) == ("", "", [("f", arguments)])


def written(family, arguments):
    """A call of `f`, as the family's template writes it."""
    return written_calls(family, ("f", arguments))


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=6,
)


@settings(max_examples=150)
@given(st.sampled_from(list(SIGNS)), st.text(), st.lists(VALUES, max_size=3))
def test_any_arguments_come_back_as_they_were_written(family, text, items):
    arguments = {"text": text, "items": items}
    assert read(family, written(family, arguments)) == ("", "", [("f", arguments)])


@pytest.mark.parametrize("family", SIGNS)
def test_a_call_cut_at_any_place_leaves_no_markup_and_no_wrong_arguments(family):
    arguments = {"text": "one two", "count": 12}
    call = written(family, arguments)
    if family == "glm-4":  # After text, its call is a new message.
        call = "<|assistant|>" + call
    for length in range(2, len(call) + 1):
        _, content, calls = read_pieces(family, ["Well " + call[:length]], "length")
        assert content == "Well"
        for name, text in calls:
            assert name == "f"
            assert text
            assert json.dumps(arguments).startswith(text)
    assert calls == [["f", json.dumps(arguments)]]


@pytest.mark.parametrize("arguments", [{"text": "word " * 300}, {"items": ["word"] * 300}], ids=["text", "items"])
@pytest.mark.parametrize("family", SIGNS)
def test_arguments_are_passed_on_as_they_come(family, arguments):
    is_thinking = family == "xml"
    reader, call, sent = new_reader(family, is_thinking=is_thinking), written(family, arguments), ""
    for at, character in enumerate(call):
        sent += "".join(part.text for part in reader.push(character, None) if part.kind == "arguments")
        assert sent.count("word") > call[:at].count("word") - 8 or (is_thinking and at < 500)


def test_text_is_passed_on_as_soon_as_it_can_be_no_marker():
    reader = new_reader("hermes", is_thinking=True)
    texts = [[part.text for part in reader.push(piece, None)] for piece in ("a <", "b</think>", "c <to", 'p {"x')]
    assert texts == [["a"], [" <b"], ["c"], [' <top {"x']]


WORDS = [*"<[]{}\"' \nxf(", "<think>", "</think>", "<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[THINK]", "[/THINK]"]
WORDS += [G, '{"name": "f", "arguments": {"text": ', "<function=f>", "<parameter=text>", "</parameter>", "</function>"]
WORDS += ["```", "<|python_tag|>", "[ARGS]", "</text>", "<parameter=count=", ', "name": "g"', ', "arguments": {}']
WORDS += [marker for family in ("olmo", "glm", "glm-4", "gemma", "deepseek") for marker in MARKERS[family]]
WORDS += ["call:f{text:", "f(text=", "f\n{", "<tool_call>f<arg_key>text</arg_key><arg_value>"]
JUMBLES = st.lists(st.sampled_from(WORDS), max_size=10)


@settings(max_examples=250)
@given(st.sampled_from(list(SIGNS)), JUMBLES, st.sampled_from(["stop", "length"]), st.booleans())
def test_any_jumble_of_markers_is_read_the_same_however_it_is_cut(family, words, reason, is_thinking):
    reply, options = "".join(words), {"is_thinking": is_thinking and "think" in SIGNS[family].lower()}
    results = [read_pieces(family, pieces, reason, **options) for pieces in ([reply], words, reply)]
    assert results[0] == results[1] == results[2]


@settings(max_examples=200)
@given(st.sampled_from(list(SIGNS)), JUMBLES, st.sampled_from(["x", "\n", "xf", '"']))
def test_a_stop_cuts_a_reply_at_one_place_however_it_is_cut(family, words, stop):
    reply, results = "".join(words), []
    for pieces in ([reply], words, reply):
        stops, passed = ContentStops(new_reader(family), [stop]), ""
        for piece, reason in [*((piece, None) for piece in pieces), ("", "stop")]:
            passed += "" if stops.found else stops.push(piece, finish_reason=reason, may_stop=True)
        results.append(passed)
    assert results == [passed] * 3
    assert reply.startswith(passed + stop) if stops.found else passed == reply
    assert stop in read_pieces(family, [reply])[1] or not stops.found


@pytest.mark.parametrize(
    ("family", "start", "repeated"),
    [
        ("hermes", "a", " "),
        ("hermes", "<think>", "\n"),
        ("hermes", "", "<tool_call>"),
        ("hermes", "<think>", '<tool_call>{"a": \''),
        ("hermes", "<think>", hermes(G)),
        ("llama", "", '{"function": '),
        ("llama", "", '{"id": ['),
        ("xml", "<function=f><parameter=count>", "\n</parameter> "),
        ("xml", "<function=f><parameter=text>\n", "\n</parameter>\nx"),
        ("hermes", "<tool_call>" + G[:-1], ', "name": "g"'),
        ("hermes", '<tool_call>{"name": "f"', ', "parameters": {}'),
        ("glm", "<tool_call>f<arg_key>text</arg_key><arg_value>", "</arg_value> x"),
        ("glm", "<think>", "<tool_call>f<arg_key>"),
        ("gemma", "", '<|tool_call>call:f{<|"|>'),
    ],
)
def test_the_work_is_linear_in_the_length_of_a_reply(monkeypatch, family, start, repeated):
    peeks, peek = [], Cursor.peek
    monkeypatch.setattr(Cursor, "peek", lambda *arguments: peeks.append(None) or peek(*arguments))
    counts = []
    for times in (200, 800):
        peeks.clear()
        read_pieces(family, start + repeated * times)
        counts.append(len(peeks))
    assert counts[1] < 5 * counts[0]
