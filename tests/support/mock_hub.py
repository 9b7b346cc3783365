"""A hub on loopback with one repository, which the real client downloads from."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

NAME = "org/tiny"


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.is_mirror = False
        """A mirror's 404 does not say what was not found."""
        self.commits = {}
        self.requests = []
        self.downloaded = []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def publish(self, folder):
        """Make the folder's files the newest commit."""
        paths = [path for path in sorted(folder.rglob("*")) if path.is_file()]
        self.head = f"{len(self.commits):040x}"
        self.commits[self.head] = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests.append(path)
        if path.startswith(f"/api/models/{NAME}/tree/"):
            files = hub.commits[hub.head]
            self._reply(200, [{"type": "file", "path": name, "size": len(files[name]), "oid": "0"} for name in files])
        elif path.startswith(f"/{NAME}/resolve/"):
            self._send_file(*path.removeprefix(f"/{NAME}/resolve/").split("/", 1))
        else:
            self._reply(404, {}, {"X-Error-Code": "RepoNotFound"})

    def do_HEAD(self):
        self.do_GET()

    def _send_file(self, revision, name):
        hub = self.server
        commit = hub.head if revision == "main" else revision
        data = hub.commits[commit].get(name)
        if data is None:
            self._reply(404, {}, {} if hub.is_mirror else {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
            return
        if self.command == "GET":
            hub.downloaded.append(name)
        self._reply(200, data, {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha1(data).hexdigest()}"'})

    def _reply(self, status, body, headers=None):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(data), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(data)

    def log_message(self, *_):
        pass
