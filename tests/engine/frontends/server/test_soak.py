"""64 clients at once on a small cache, some leaving and some in error, wave after wave."""

import json
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.server_process import Server, until

pytestmark = pytest.mark.slow

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
CLIENTS, WAVES, TURNS = 64, 10, 6
SCHEMA = {"type": "array", "items": {"enum": ["x", "y", 3]}, "minItems": 4}
BAD = [
    (b"{", 400),
    ({"model": "absent", "prompt": "a"}, 404),
    ({"model": "tiny", "prompt": "x" * 2000}, 400),
    ({"model": "tiny", "prompt": ["runs at first", [9999]]}, 400),
    ({"model": "tiny", "prompt": [[1], [9999]], "max_tokens": 500}, 400),
    ({"model": "tiny", "prompt": "a", "n": 1000}, 400),
]


def good_request(index):
    draw = random.Random(index)
    prompt = "A shared start, longer than a page. " * draw.randrange(3) + str(index) * draw.randrange(1, 20)
    body = {"model": draw.choice(["tiny", "tuned"]), "max_tokens": draw.randrange(1, 30), "seed": index}
    body |= {"temperature": draw.choice([0, 1]), "n": draw.choice([1, 1, 2]), "stream": draw.random() < 0.5}
    if draw.random() < 0.2:
        body["response_format"] = {"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMA}}
    if draw.random() < 0.5:
        return TEXT, body | {"prompt": prompt, "logprobs": draw.choice([None, 1])}
    return CHAT, body | {"messages": [{"role": "user", "content": prompt}]}


def choices(server, request):
    """All that a response says but its id and time. Chunks of different choices may come in any order."""
    status, body = server.ask(*request)
    assert status == 200, body
    if isinstance(body, dict):
        return body["choices"], body["usage"]
    assert body.pop() == "[DONE]"
    return sorted((chunk["choices"][0] for chunk in body), key=lambda choice: choice["index"])


def test_every_good_request_is_answered_as_if_alone(folder, adapter, tmp_path):
    requests = [good_request(index) for index in range(100)]
    options = ["--served-model-name", "tiny", "--lora", f"tuned={adapter}", "--block-size", 16, "--num-blocks", 48]
    with Server(tmp_path, folder, *options) as server:
        alone = [choices(server, request) for request in requests]

        def client(seed):
            draw = random.Random(seed)
            for _ in range(TURNS):
                index, kind = draw.randrange(len(requests)), draw.random()
                route, body = requests[index]
                if kind < 0.6:
                    assert choices(server, requests[index]) == alone[index], json.dumps(body)
                elif kind < 0.8:
                    connection = server.send(route, body | {"max_tokens": 500})
                    if body["stream"] and draw.random() < 0.7:
                        with connection.getresponse() as response:
                            response.readline()
                    connection.close()
                else:
                    bad, status = draw.choice(BAD)
                    assert server.ask(TEXT, bad)[0] == status

        history = []
        for wave in range(WAVES):
            with ThreadPoolExecutor(CLIENTS) as pool:
                list(pool.map(client, range(wave * CLIENTS, (wave + 1) * CLIENTS)))
            until(server.is_idle)
            history.append(server.metrics())
        assert "Traceback" not in server.log
    last = history[-1]
    assert last["preemptions_total"] > 0
    assert last[f"requests_total {TEXT} 499"] > 0
    if sys.platform == "linux":  # Only there does Prometheus report on the process.
        memory = [round(metrics["process_resident_memory_bytes"] / 1e6, 1) for metrics in history]
        print(memory, {name: count for name, count in last.items() if name.startswith(("requests_", "preempt"))})
        # The first waves trace each shape. Over the last five, a leak of 2 kB a request would take more than this.
        assert memory[-1] - memory[WAVES // 2 - 1] < 3.5, memory
        assert last["process_open_fds"] <= history[0]["process_open_fds"] + 2
