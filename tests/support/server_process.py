"""A real `tokenplane serve` on loopback, and ways to ask it things."""

import http.client
import json
import os
import re
import socket
import subprocess
import sys
import time

PATIENCE = 120
_READY = r'Serving .* at http://127.0.0.1:(\d+)/v1("})?\n'


def until(condition, patience=PATIENCE):
    """Wait for `condition` to give something true, and return that."""
    deadline = time.monotonic() + patience
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return value


class Server:
    """Its standard error goes to a file in `folder`. It is killed when its `with` block ends."""

    def __init__(self, folder, model, *options, key=None, env=(), patience=PATIENCE):
        self.key = key
        self._patience = patience  # The seconds that it may take to start, or to answer its `client`.
        self._log = folder / "server.log"
        command = [sys.executable, "-m", "tokenplane_engine", "serve", model, "--port", 0, "--backend", "cpu"]
        env = os.environ | dict(env) | ({"TOKENPLANE_API_KEY": key} if key else {})
        with self._log.open("wb") as log:
            self.process = subprocess.Popen([*map(str, (*command, "--threads", 1, *options))], stderr=log, env=env)

    def __enter__(self):
        try:
            until(lambda: re.search(_READY, self.log) or self.process.poll() is not None, self._patience)
            found = re.search(_READY, self.log)
            assert found, self.log
        except BaseException:
            self.__exit__()
            raise
        self.port = int(found[1])
        self.url = f"http://127.0.0.1:{self.port}"
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    def client(self):
        import openai

        transport = openai.DefaultHttpxClient(trust_env=False)
        return openai.OpenAI(
            base_url=f"{self.url}/v1",
            api_key=self.key or "none",
            max_retries=0,
            timeout=self._patience,
            http_client=transport,
        )

    def send(self, path, body=None, method=None, headers=()):
        """A connection on which the request has been sent. `body` is a dict, bytes, or bytes in chunks."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        usual = {"content-type": "application/json"} | ({"authorization": f"Bearer {self.key}"} if self.key else {})
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        connection.request(method or ("GET" if body is None else "POST"), path, data, usual | dict(headers))
        return connection

    def send_narrowly(self, path, body):
        """The same on a connection whose buffers are small, so that the server soon notices if it is not read."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port)
        connection.sock = socket.socket()
        connection.sock.settimeout(PATIENCE)
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 14)
        connection.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 1024)
        connection.sock.connect(("127.0.0.1", self.port))
        connection.request("POST", path, json.dumps(body), {"authorization": f"Bearer {self.key}"})
        return connection

    def ask(self, *request, **more):
        return answer(self.send(*request, **more))

    def metrics(self, model=None):
        """The samples of one model, or the sums over all, by their name and their other labels."""
        from prometheus_client.parser import text_string_to_metric_families

        totals = {}
        for family in text_string_to_metric_families(self.ask("/metrics")[1]):
            for sample in family.samples:
                labels = dict(sample.labels)
                if labels.pop("model", None) == model or model is None:
                    key = " ".join([sample.name.removeprefix("tokenplane_"), *labels.values()])
                    totals[key] = totals.get(key, 0) + sample.value
        return totals

    def is_idle(self):
        now = self.metrics()
        free = now["kv_pages_free"] == now["kv_pages"] and now["adapter_pages_free"] == now["adapter_pages"]
        return free and now["requests_in_flight"] == now["running_sequences"] == now["waiting_sequences"] == 0


def answer(connection):
    """(status, body): parsed JSON, a stream's list of events, or text."""
    try:
        response = connection.getresponse()
        text, kind = response.read().decode(), response.getheader("content-type", "")
    finally:
        connection.close()
    if kind.startswith("text/event-stream"):
        *events, rest = text.split("\n\n")
        assert not rest
        assert all(event.startswith("data: ") for event in events)
        return response.status, [event[6:] if event == "data: [DONE]" else json.loads(event[6:]) for event in events]
    return response.status, json.loads(text) if kind == "application/json" else text
