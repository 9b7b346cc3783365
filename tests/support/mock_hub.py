"""A hub on loopback with one repository, which the real client downloads from."""

import contextlib
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import huggingface_hub
from huggingface_hub import constants

NAME = "org/tiny"


class MockHub(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.is_mirror = False
        """A mirror's 404 does not say what was not found."""
        self.commits = {}
        self.refs = {}
        """The commit of each branch and tag."""
        self.requests = []
        self.downloaded = []
        self.after_listing = lambda: None
        self.send_body = lambda name, data, write: write(data)
        """Sends a file, after its headers. A test replaces it to hold a download back."""
        self.refused = set()
        """The files whose download gets a 400."""
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    @property
    def head(self):
        return self.refs["main"]

    def publish(self, folder, ref="main"):
        """Make the folder's files a new commit, point `ref` at it, and return it."""
        paths = [path for path in sorted(folder.rglob("*")) if path.is_file()]
        commit = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        self.commits[commit] = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
        self.refs[ref] = commit
        return commit


@contextlib.contextmanager
def hub_in_use(monkeypatch, cache):
    """Start a hub, and point this process and its children at it and at the folder `cache`."""
    with MockHub() as hub:
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", hub.url)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_HUB_CACHE", str(cache))
        monkeypatch.setenv("HF_HUB_OFFLINE", "0")
        monkeypatch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield hub
        hub.shutdown()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = urlsplit(self.path).path
        self.server.requests.append(unquote(path))
        # The client quotes the slashes of a revision, so the path is split first.
        match [unquote(part) for part in path.split("/")[1:]]:
            case ["api", "models", "org", "tiny", "revision", revision]:
                self._at_revision(revision, self._send_info)
            case ["api", "models", "org", "tiny", "tree", revision, *_]:
                self._at_revision(revision, self._send_tree)
            case ["org", "tiny", "resolve", revision, *name]:
                self._at_revision(revision, self._send_file, "/".join(name))
            case _:
                self._reply(404, {}, {"X-Error-Code": "RepoNotFound"})

    def do_HEAD(self):
        self.do_GET()

    def _at_revision(self, revision, send, *arguments):
        commit = self.server.refs.get(revision, revision)
        if commit in self.server.commits:
            send(commit, *arguments)
        else:
            self._not_found({"X-Error-Code": "RevisionNotFound"})

    def _send_info(self, commit):
        siblings = [{"rfilename": name} for name in self.server.commits[commit]]
        self.server.after_listing()
        self._reply(200, {"id": NAME, "sha": commit, "siblings": siblings})

    def _send_tree(self, commit):
        files = self.server.commits[commit]
        self._reply(200, [{"type": "file", "path": name, "size": len(files[name]), "oid": "0"} for name in files])

    def _send_file(self, commit, name):
        hub = self.server
        data = hub.commits[commit].get(name)
        if data is None:
            self._not_found({"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        elif self.command == "GET" and name in hub.refused:
            self._reply(400, {}, {})
        else:
            etag = f'"{hashlib.sha1(data).hexdigest()}"'
            self._send_headers(200, len(data), {"X-Repo-Commit": commit, "ETag": etag})
            if self.command == "GET":
                hub.downloaded.append(name)
                with contextlib.suppress(ConnectionError):  # The client may stop a download.
                    hub.send_body(name, data, self.wfile.write)

    def _not_found(self, headers):
        self._reply(404, {}, {} if self.server.is_mirror else headers)

    def _reply(self, status, body, headers=None):
        data = json.dumps(body).encode()
        self._send_headers(status, len(data), headers or {})
        if self.command == "GET":
            self.wfile.write(data)

    def _send_headers(self, status, length, headers):
        self.send_response(status)
        for name, value in {"Content-Length": length, **headers}.items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *_):
        pass
