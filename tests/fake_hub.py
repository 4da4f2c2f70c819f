"""A Hugging Face Hub on loopback whose repositories all require a token."""

import hashlib
import json
import re
import threading
import uuid
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "c" * 40
ROUTE = re.compile(r"/(?:api/models/|api/datasets/|datasets/)?([^/]+/[^/]+)(?:/(\w+)/[^/]+/?(.*))?")


class FakeHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), RequestHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.token = f"hf_{uuid.uuid4().hex}"
        self.repositories = {}
        """The directory of each repository, by ID."""
        self.public_suffixes = ()
        """Requests for other paths require the token."""
        self.denied_paths = []


class RequestHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        if not (route := ROUTE.fullmatch(path)) or route[1] not in self.server.repositories:
            return self.send_body(b"{}", 404, {"X-Error-Code": "RepoNotFound"})
        is_authorized = self.headers["Authorization"] == f"Bearer {self.server.token}"
        if not is_authorized and not path.endswith(self.server.public_suffixes):
            self.server.denied_paths.append(path)
            return self.send_body(b"{}", 401, {"X-Error-Code": "GatedRepo"})
        repository, action, name = route.groups()
        files = {file.name: file.read_bytes() for file in self.server.repositories[repository].iterdir()}
        if name and name not in files:
            return self.send_body(b"{}", 404, {"X-Error-Code": "EntryNotFound"})
        if action == "resolve":
            return self.send_body(files[name], headers={"ETag": f'"{hashlib.sha1(files[name]).hexdigest()}"'})
        if action == "tree":
            listing = [
                {"type": "file", "path": name, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
                for name, content in files.items()
            ]
            return self.send_body(json.dumps(listing).encode())
        siblings = [{"rfilename": name} for name in files]
        return self.send_body(json.dumps({"id": repository, "sha": COMMIT, "siblings": siblings}).encode())

    do_HEAD = do_GET

    def send_body(self, body, status=200, headers=None):
        if status == 200 and (byte_range := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")):
            body = body[int(byte_range[1]) : int(byte_range[2]) + 1]
            status = 206
        self.send_response(status)
        for name, value in {"Content-Length": len(body), "X-Repo-Commit": COMMIT, **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@contextmanager
def serve_fake_hub():
    with FakeHub() as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
