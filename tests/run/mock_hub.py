"""The part of the Hub that takes uploads, on loopback. Weights go through Git LFS, as its client sends them."""

import base64
import json
import socket
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from huggingface_hub import constants

TOKEN = "made-up"
USER = "me"
HANG_UP = 0
_COMMIT = "c" * 40


@dataclass
class Repository:
    private: bool
    files: dict = field(default_factory=dict)


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, answer = self.server.answer(self.path.partition("?")[0], self.headers, body)
        if status == HANG_UP:
            return
        content = json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_PUT = do_POST

    def log_message(self, *_):
        """Keeps the tests' output clean."""


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.address = f"http://127.0.0.1:{self.server_port}"
        self.repositories = {}
        self.large_files = {}
        self.received = []
        """The path and the body of each request."""
        self.faults = {}
        """For a piece of a path, the status with which each request for it fails."""

    def answer(self, path, headers, body):
        self.received.append((path, body))
        for piece, status in self.faults.items():
            if piece in path:
                return status, {"error": "Not now."}
        if path.startswith("/storage/"):
            self.large_files[path.removeprefix("/storage/")] = body
            return 200, {}
        if headers.get("Authorization") != f"Bearer {TOKEN}":
            return 401, {"error": "Invalid credentials."}
        if path == "/api/repos/create":
            return self._create(json.loads(body))
        if path == "/api/validate-yaml":
            return 200, {}
        if path.endswith("/objects/batch"):
            return 200, {"objects": [self._place_for(each) for each in json.loads(body)["objects"]]}
        if "/preupload/" in path:
            return 200, {"files": [self._mode_of(each["path"]) for each in json.loads(body)["files"]]}
        name = path.removeprefix("/api/models/").removesuffix("/commit/main")
        repository = self.repositories[name]
        if path.endswith("/commit/main"):
            self._commit(repository, body)
            return 200, {"commitUrl": f"{self.address}/{name}/commit/{_COMMIT}", "commitOid": _COMMIT}
        siblings = [{"rfilename": file} for file in repository.files]
        return 200, {"id": name, "private": repository.private, "siblings": siblings}

    def _create(self, request):
        name = f"{request['organization'] or USER}/{request['name']}"
        status = 409 if name in self.repositories else 200
        self.repositories.setdefault(name, Repository(private=request.get("visibility") == "private"))
        return status, {"url": f"{self.address}/{name}"}

    def _mode_of(self, name):
        is_large = name.endswith((".safetensors", ".gguf"))
        return {"path": name, "uploadMode": "lfs" if is_large else "regular", "shouldIgnore": False}

    def _place_for(self, file):
        return file | {"actions": {"upload": {"href": f"{self.address}/storage/{file['oid']}"}}}

    def _commit(self, repository, body):
        for line in map(json.loads, body.splitlines()):
            entry = line["value"]
            if line["key"] == "file":
                repository.files[entry["path"]] = base64.b64decode(entry["content"])
            elif line["key"] == "lfsFile":
                repository.files[entry["path"]] = self.large_files[entry["oid"]]


@contextmanager
def mock_hub(monkeypatch):
    """While it serves, this process can look up no other host and connect to no other port."""
    with MockHub() as hub:
        look_up = socket.getaddrinfo

        def only_the_mock(host, port, *arguments, **options):
            assert (host, port) == hub.server_address, f"A test asked for {host}:{port}."
            return look_up(host, port, *arguments, **options)

        monkeypatch.setattr(socket, "getaddrinfo", only_the_mock)
        monkeypatch.setattr(constants, "ENDPOINT", hub.address)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        # Xet opens its connections outside Python, where the guard would not see them.
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr("time.sleep", lambda _seconds: None)  # The client waits before it tries again.
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
