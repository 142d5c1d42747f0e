"""A stand-in for the Hugging Face hub, on loopback, for the real client to talk to."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest
from huggingface_hub import constants

from trainer.pretrained.files import names_in


class Hub(ThreadingHTTPServer):
    """Serves the folder ``root/owner/name`` as the model ``owner/name``."""

    commit = "c" * 40

    def __init__(self, root, cache):
        super().__init__(("127.0.0.1", 0), Handler)
        self.root, self.cache, self.url = root, cache, f"http://127.0.0.1:{self.server_port}"
        self.requests, self.downloads = [], []
        self.answering = threading.Event()
        self.answering.set()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        hub.requests.append(path)
        if not hub.answering.is_set():
            hub.answering.wait()
            return
        hub_id, _, rest = path.removeprefix("/api/models").lstrip("/").partition("/resolve/")
        file, body = hub.root / hub_id / rest.partition("/")[2], None
        if file.is_file():
            body = file.read_bytes()
            if self.command == "GET":
                hub.downloads.append(f"{hub_id}/{file.name}")
        elif file.is_dir():
            siblings = [{"rfilename": name} for name in names_in(file)]
            body = json.dumps({"id": hub_id, "sha": hub.commit, "siblings": siblings}).encode()
        self.send_response(404 if body is None else 200)
        self.send_header("Content-Length", str(len(body or b"")))
        self.send_header("ETag", hashlib.sha256(body or b"").hexdigest())
        self.send_header("X-Repo-Commit", hub.commit)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body or b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The hub of this process and of its children, with an empty cache."""
    server = Hub(tmp_path / "hub", tmp_path / "home/hub")
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(server.cache))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setenv("HF_ENDPOINT", server.url)
    monkeypatch.setenv("HF_HOME", str(server.cache.parent))
    monkeypatch.setenv("HF_HUB_CACHE", str(server.cache))
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    yield server
    server.answering.set()
    server.shutdown()
    server.server_close()
