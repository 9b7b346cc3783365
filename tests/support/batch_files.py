"""Input files, and what is compared of output files."""

import json

from tokenplane_engine.frontends.batch.records import make_record
from tokenplane_engine.frontends.service import ServiceConfig

NAME = "tiny"
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"


def config(model, **settings):
    return ServiceConfig(model=str(model), name=NAME, settings={"backend": "cpu", "threads": 1} | settings)


def request(index, **body):
    """Chats and completions take turns. They are sampled with a seed, and an earlier one is often the longer."""
    text = f"request {index}: é"
    asked = {"messages": [{"role": "user", "content": text}]} if index % 2 else {"prompt": text}
    body = {"model": NAME, "max_tokens": 12 - 5 * index % 11, "temperature": 1, "seed": index} | asked | body
    return {"custom_id": f"id-{index}", "method": "POST", "url": CHAT if index % 2 else COMPLETIONS, "body": body}


def write_lines(path, lines):
    """A line is bytes, or a value to be written as JSON."""
    encoded = (line if isinstance(line, bytes) else json.dumps(line, ensure_ascii=False).encode() for line in lines)
    path.write_bytes(b"".join(line + b"\n" for line in encoded))
    return path


def read_records(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def answers(path):
    """Each record, less what differs from run to run."""
    found = []
    for record in read_records(path):
        body = record["response"]["body"] if record["response"] else {}
        found.append((record["custom_id"], body.get("choices"), body.get("usage"), record["error"]))
    return found


def echo(work):
    """Stands for the engine where only the files matter."""
    for entry in work.entries():
        yield make_record(work.identity.job, entry, entry.problem or {"choices": entry.body})
