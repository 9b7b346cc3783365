"""vLLM's request fields through the official client's `extra_body`, with transformers as the oracle."""

import json
import re

import openai
import pytest
import torch
import transformers

from tests.engine.frontends.openai.chat_jobs import Chat, allowed_by
from tests.engine.frontends.openai.test_generation import CHAT, CLOCK, HELLO, MODEL, TEXT, streamed, whole
from tests.support.beams import transformers_beams
from tests.support.server_process import Server
from tests.support.tiny_chat_model import BOS, CONTEXT, EOS, make_tokenizer
from tests.support.tiny_models import oracle
from tokenplane_engine import SamplingParams
from tokenplane_engine.frontends.openai.context import RequestContext
from tokenplane_engine.frontends.openai.generation import start_completion
from tokenplane_engine.frontends.openai.schema import CompletionBody

# The client calls /v1/completions deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

PREFILL = [*HELLO, {"role": "assistant", "content": "Well, "}]
GBNF = 'root ::= animal "s"?  # Or several.\nanimal ::= "cat" | "d" [a-c]{2}'
STRUCTURES = [
    ({"structured_outputs": {"choice": ["yes", "yes/no", 'é"']}}, 'yes|yes/no|é"'),
    ({"structured_outputs": {"regex": r"^[0-9]{2}/[a-c]\.$"}}, r"[0-9]{2}/[a-c]\."),
    ({"structured_outputs": {"json": {"enum": [[1, 2], None]}, "disable_any_whitespace": True}}, r"\[1, 2\]|null"),
    ({"structured_outputs": {"json": '{"type": "boolean"}'}}, "true|false"),
    ({"structured_outputs": {"grammar": GBNF}}, "(cat|d[a-c]{2})s?"),
    ({"grammar": 'start: ANY "!"\nANY: /[xy]/'}, "[xy]!"),
]


def spelt(text):
    return make_tokenizer().encode(text, add_special_tokens=False).ids


@pytest.fixture(scope="module")
def reference(folder):
    return oracle(folder)


@pytest.fixture(scope="module")
def tokenizer(folder):
    return transformers.PreTrainedTokenizerFast.from_pretrained(folder)


def complete(client, prompt="Hi", **extra):
    return client.completions.create(model=MODEL, prompt=prompt, extra_body=extra)


def chat(client, messages=HELLO, **extra):
    return client.chat.completions.create(model=MODEL, messages=messages, extra_body=extra)


@pytest.mark.parametrize(("fields", "pattern"), STRUCTURES)
def test_an_output_has_its_structure_on_both_routes_and_after_reasoning(client, fields, pattern):
    request = fields | {"n": 4, "seed": 1, "temperature": 2}
    texts = [choice.text for choice in complete(client, **request).choices]
    bias = {str(id): 30 for id in spelt("a</think>")}
    replies = chat(client, reasoning_effort="high", logit_bias=bias, **request).choices
    texts += [choice.message.content for choice in replies]
    assert [text for text in texts if not re.fullmatch(pattern, text)] == []
    assert len(set(texts)) > 1
    assert any(getattr(choice.message, "reasoning_content", None) for choice in replies)


def test_a_structured_answer_leaves_room_for_a_call(offline):
    allowed = allowed_by(offline, tools=[CLOCK], structured_outputs={"json_object": True})
    assert '{"a": 1}' in allowed
    assert '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>' in allowed
    assert "[1]" not in allowed


def test_a_final_message_is_continued_as_transformers_renders_it(client, offline, tokenizer, reference):
    ids = tokenizer.apply_chat_template(PREFILL, continue_final_message=True, return_dict=False)
    expected = reference.generate(torch.tensor([ids]), max_new_tokens=6, do_sample=False)[0, len(ids) :].tolist()
    request = {"continue_final_message": True, "add_generation_prompt": False}
    response = chat(client, PREFILL, max_tokens=6, return_token_ids=True, return_prompt_text=True, echo=True, **request)
    assert (response.prompt_token_ids, response.choices[0].token_ids) == (ids, expected)
    assert response.prompt_text == offline.chat_prompt(PREFILL, **request).text == tokenizer.decode(ids)
    assert response.choices[0].message.content == "Well, " + tokenizer.decode(expected, skip_special_tokens=True)


def test_a_continued_message_stays_text(client):
    messages = [*HELLO, {"role": "assistant", "content": "</s><think>"}]
    ids = chat(client, messages, continue_final_message=True, return_token_ids=True, max_tokens=1).prompt_token_ids
    assert ids[0] == BOS > max(ids[1:])


def test_documents_and_the_generation_prompt_reach_the_template(tmp_path):
    source = "{% for d in documents or [] %}[{{ d.text }}]{% endfor %}{{ messages[0].content }}"
    template = Chat(tmp_path, source + "{{ '>' if add_generation_prompt }}")
    assert template.text(documents=[{"text": "a"}]) == "[a]?>"
    assert template.text(add_generation_prompt=False) == "?"
    assert template.control_tokens(documents=[{"text": "</s>"}]) == []
    assert template.control_tokens(add_special_tokens=True) == ["<s>"]


@pytest.mark.parametrize("count", [0, 3])
def test_prompt_logprobs_are_those_of_transformers_in_vllms_shape(client, reference, tokenizer, count):
    request = {"prompt_logprobs": count, "return_token_ids": True, "max_tokens": 1}
    greedy = complete(client, max_tokens=2, return_token_ids=True).choices[0]
    (choice,) = complete(client, greedy.prompt_token_ids + greedy.token_ids, echo=True, logprobs=0, **request).choices
    assert [len(top) for top in choice.logprobs.top_logprobs[1:]] == [1] * 5
    assert choice.prompt_logprobs[-1][str(greedy.token_ids[-1])]["rank"] == 1
    for holder in (choice, chat(client, **request)):
        ids, (first, *entries) = holder.prompt_token_ids, holder.prompt_logprobs
        assert first is None
        rows = reference(torch.tensor([ids])).logits[0, :-1].log_softmax(-1)
        for token, entry, row in zip(ids[1:], entries, rows, strict=True):
            order = row.argsort(descending=True).tolist()
            assert list(map(int, entry)) == list(dict.fromkeys([token, *order[:count]]))
            for id, described in zip(map(int, entry), entry.values(), strict=True):
                rank = order.index(id) + 1
                assert described == {
                    "logprob": pytest.approx(row[id].item(), abs=5e-3),
                    "rank": rank if rank <= max(count, 1) else None,
                    "decoded_token": tokenizer.decode([id]),
                }


def test_beams_are_the_choices_that_transformers_finds(client, server, reference):
    stops = [EOS, *range(0, 256, 11)]
    request = {"length_penalty": 0.5, "stop_token_ids": stops, "max_tokens": 6, "return_token_ids": True}
    choices = complete(client, ["Hi", "Ho"], use_beam_search=True, n=3, temperature=0, **request).choices
    reply = chat(client, beam_width=3, **request)
    searches = [(choices[0], choices[:3]), (choices[3], choices[3:]), (reply, reply.choices)]
    for holder, beams in searches:
        expected, _ = transformers_beams(reference, holder.prompt_token_ids, 3, 6, stops, length_penalty=0.5)
        assert [beam.token_ids for beam in beams] == expected
    chunks = streamed(server, TEXT, prompt=["Hi", "Ho"], beam_width=[3], **request)
    assert sorted((chunk["choices"][0] for chunk in chunks), key=lambda c: c["index"]) == [c.to_dict() for c in choices]


def test_a_search_that_finds_fewer_beams_leaves_the_next_prompts_indices_alone(client, server):
    request = {"beam_width": 3, "structured_outputs": {"choice": ["a", "b"]}}
    indices = [choice.index for choice in complete(client, ["Hi", "Ho"], **request).choices]
    chunks = streamed(server, TEXT, prompt=["Hi", "Ho"], **request)
    assert indices == sorted(chunk["choices"][0]["index"] for chunk in chunks) == [0, 1, 3, 4]


def test_a_truncated_prompt_is_what_is_counted_and_echoed(client, tokenizer):
    response = complete(client, "x" * 2000 + "end", truncate_prompt_tokens=5, echo=True, max_tokens=0)
    assert (response.choices[0].text, response.usage.prompt_tokens) == ("<s>xend", 5)
    assert complete(client, truncate_prompt_tokens=5, echo=True, max_tokens=0).choices[0].text == "Hi"
    messages = [{"role": "user", "content": "x" * 2000}]
    response = chat(client, messages, truncate_prompt_tokens=-1, max_tokens=CONTEXT - 20, stop_token_ids=[*range(256)],
                    return_token_ids=True)  # fmt: skip
    assert response.prompt_token_ids == tokenizer.apply_chat_template(messages, return_dict=False)[-20:]


@pytest.mark.parametrize(
    ("fields", "text", "stop_reason"),
    [
        ({}, "a, b.", None),
        ({"skip_special_tokens": False}, "a<s>, b.", None),
        ({"skip_special_tokens": False, "include_stop_str_in_output": True}, "a<s>, b.</s>", None),
        ({"stop": ["zz", "b."]}, "a, ", "b."),
        ({"stop": "b.", "include_stop_str_in_output": True}, "a, b.", "b."),
        ({"stop": "<s>, b."}, "a", "<s>, b."),
        ({"stop_token_ids": spelt(".")}, "a, b", spelt(".")[0]),
        ({"stop_token_ids": spelt("."), "include_stop_str_in_output": True}, "a, b.", spelt(".")[0]),
    ],
)
def test_the_end_of_an_output_is_shown_and_named_as_asked(client, server, strings, fields, text, stop_reason):
    said = "a<s>, b."
    ids = spelt(said) + ([] if stop_reason else [EOS])
    request = {"temperature": 0, "return_token_ids": True, **fields}
    strings.say(said)
    (choice,) = complete(client, **request).choices
    assert (choice.text, choice.stop_reason, choice.token_ids) == (text, stop_reason, ids)
    strings.say(said)
    first, *others = streamed(server, CHAT, messages=HELLO, **request)
    choices = [chunk["choices"][0] for chunk in (first, *others)]
    assert "".join(choice["delta"].get("content", "") for choice in choices) == text
    assert [id for choice in choices for id in choice.get("token_ids", ())] == ids
    assert choices[-1]["stop_reason"] == stop_reason
    assert ["prompt_token_ids" in chunk for chunk in (first, *others)] == [True] + [False] * len(others)
    if stop_reason:
        whole(server, TEXT, prompt="a", temperature=0, max_tokens=1)  # Takes the script's last token.


def test_the_small_switches(client, strings):
    request = {"return_tokens_as_token_ids": True, "return_token_ids": True, "max_tokens": 3, "request_id": "mine"}
    request |= {"allowed_token_ids": spelt("ab"), "bad_words": ["b"], "priority": -3}
    names = [f"token_id:{id}" for id in spelt("aaa")]
    (choice,) = complete(client, logprobs=1, add_special_tokens=False, **request).choices
    assert (choice.prompt_token_ids, choice.logprobs.tokens) == (spelt("Hi"), names)
    response = chat(client, logprobs=True, **request)
    assert (response.id, [entry.token for entry in response.choices[0].logprobs.content]) == ("chatcmpl-mine", names)
    strings.say("<think>Hm.</think>Yes.")
    message = chat(client, temperature=0, include_reasoning=False).choices[0].message
    assert message.to_dict() == {"role": "assistant", "content": "Yes.", "refusal": None}


def test_a_result_counts_the_tokens_that_came_from_the_prefix_cache(folder, open_llm):
    llm = open_llm(folder, block_size=16)
    results = [llm.generate([[*range(40), last]], SamplingParams(max_tokens=20))[0] for last in (1, 2)]
    assert [result.num_cached_tokens for result in results] == [0, 32]


def test_priority_counts_only_among_one_callers_requests(folder, open_llm):
    llm = open_llm(folder, max_num_seqs=1)
    order, calls = [], []

    def submit_others():  # On the engine's thread, so that they all wait before any starts.
        for caller, priority in [] if calls else [("ann", 5), ("bob", 9), ("ann", -5), ("eve", -99)]:
            name = f"{caller} {priority}"
            context = RequestContext(model="m", llm=llm, caller=caller, notify=lambda name=name: order.append(name))
            calls.append(
                start_completion(CompletionBody(model="m", prompt="a", max_tokens=1, priority=priority), context)
            )

    llm.submit([1], SamplingParams(max_tokens=1), notify=submit_others).result()
    for call in calls:
        call.result()
    assert list(dict.fromkeys(order)) == ["ann -5", "bob 9", "ann 5", "eve -99"]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"structured_outputs": {}}, "exactly one of"),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "exactly one of"),
        ({"structured_outputs": {"regex": "a", "whitespace_pattern": ""}}, "whitespace_pattern is not supported"),
        ({"structured_outputs": {"regexp": "a"}}, "structured_outputs.regexp"),
        ({"structured_outputs": {"regex": "(?=a)"}}, "look-around"),
        ({"structured_outputs": {"regex": "a\\"}}, "backslash"),
        ({"structured_outputs": {"json": "[]"}}, "must be a JSON schema"),
        ({"structured_outputs": {"choice": []}}, "structured_outputs.choice"),
        ({"grammar": "root ::= missing"}, "not valid GBNF"),
        ({"grammar": "root ::= a\n" * 300}, "may have 256 rules"),
        ({"grammar": "start: x", "response_format": {"type": "json_object"}}, "grammar and response_format"),
        ({"grammar": "start: %json " + json.dumps({"patternProperties": dict.fromkeys(range(33), True)})}, "over 32"),
        ({"guided_json": {}}, "use structured_outputs.json"),
        ({"repetition_detection": {}}, "'repetition_detection' is not a supported"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "cannot both be true"),
        ({"documents": [{"text": "a"}]}, "no place for documents"),
        ({"prompt_logprobs": 1, "stream": True}, "prompt_logprobs cannot be set with stream"),
        ({"use_beam_search": True, "n": 33}, "at most 32"),
        ({"use_beam_search": True, "temperature": 0.5}, "temperature cannot be set"),
        ({"beam_width": [4, 33]}, r"beam_width\[1\]"),
        ({"beam_width": 4, "n": 2}, "returns all its 4 beams"),
        ({"beam_width": 2, "stop": "a"}, "stop cannot be set"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(client, fields, message):
    with pytest.raises(openai.BadRequestError, match=message):
        chat(client, **fields)


def test_the_work_of_many_prompts_is_bounded(client):
    with pytest.raises(openai.BadRequestError, match="over 128 choices"):
        complete(client, ["a"] * 5, beam_width=[32, 1])
    with pytest.raises(openai.BadRequestError, match="too large for 128 prompts"):
        complete(client, ["a"] * 128, bad_words=["b" * 9] * 256)
    with pytest.raises(openai.BadRequestError, match="over 262,144 entries"):
        complete(client, "é" * 50, n=128, prompt_logprobs=20)


@pytest.mark.slow
def test_a_trained_model_continues_searches_and_chooses_as_transformers_does(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer, reference = transformers.AutoTokenizer.from_pretrained(name), oracle(name)
    messages = [
        {"role": "user", "content": "Name the capital of Peru."},
        {"role": "assistant", "content": "The capital of Peru is"},
    ]
    ids = tokenizer.apply_chat_template(messages, continue_final_message=True, return_dict=False)
    with Server(tmp_path, name, "--max-model-len", 256) as server, server.client() as client:

        def ask(**extra):
            extra |= {"continue_final_message": True, "return_token_ids": True}
            return client.chat.completions.create(model=name, messages=messages, max_tokens=8, extra_body=extra)

        response = ask(use_beam_search=True, n=3, prompt_logprobs=0)
        counted = server.ask("/tokenize", {"messages": messages, "continue_final_message": True})[1]
        assert response.prompt_token_ids == counted["tokens"] == ids
        expected, _ = transformers_beams(reference, ids, 3, 8, [tokenizer.eos_token_id])
        assert [choice.token_ids for choice in response.choices] == expected
        rows = reference(torch.tensor([ids])).logits[0].log_softmax(-1)
        scores = [entry[str(id)]["logprob"] for id, entry in zip(ids[1:], response.prompt_logprobs[1:], strict=True)]
        assert scores == pytest.approx(rows[range(len(ids) - 1), ids[1:]].tolist(), abs=0.02)
        assert ask(structured_outputs={"choice": [" Oslo", " Lima", " Rome"]}).choices[0].message.content == " Lima"
        assert "Lima" in ask(temperature=0).choices[0].message.content
        assert "Lima" not in ask(temperature=0, bad_words=["Lima"]).choices[0].message.content
