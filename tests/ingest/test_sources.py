import http.server
import json
import os
import shutil
import subprocess
import sys
import threading
from contextlib import contextmanager
from functools import partial
from urllib.parse import unquote, urlsplit

import pytest

import capt_ray
from tests.ingest.test_prepare import write_redial


@contextmanager
def serve_http(handler):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def site_url(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (tmp_path / "site").mkdir()
    write_redial(tmp_path / "site/raw", conversation_count=20)
    for archive_format in ("zip", "gztar"):
        shutil.make_archive(tmp_path / "site/redial", archive_format, tmp_path / "site", "raw")
    with serve_http(partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "site")) as url:
        yield url


@pytest.mark.parametrize(
    "path", ["{directory}/redial.zip", "{url}/redial.tar.gz", "{url}/redial.zip?key=secret", "{url}/raw/"]
)
def test_a_public_dataset_is_read_from_an_archive_or_url(site_url, tmp_path, path):
    result = capt_ray.prepare("ReDial", path.format(directory=tmp_path / "site", url=site_url), tmp_path / "out")
    assert result["rows"] == 40
    assert "secret" not in (tmp_path / "out/manifest.json").read_text()
    assert capt_ray.prepare("redial", tmp_path / "site/raw", tmp_path / "out")["reused"]


def test_errors_name_the_invalid_archive_or_url(site_url, tmp_path):
    (tmp_path / "site/truncated.zip").write_bytes((tmp_path / "site/redial.zip").read_bytes()[:200])
    expected_messages = {
        f"{site_url}/missing.zip?key=secret": r"cannot download .*missing.zip: HTTP Error 404",
        f"{site_url}/truncated.zip": r"127.0.0.1:\d+/truncated.zip cannot be extracted",
        site_url.replace("//", "//me:secret@") + "/redial.zip": "contains a password",
    }
    for path, message in expected_messages.items():
        with pytest.raises(capt_ray.InputError, match=message) as error_info:
            capt_ray.prepare("redial", path, tmp_path / "out")
        assert "secret" not in str(error_info.value)


class MockHubHandler(http.server.BaseHTTPRequestHandler):
    """A mock of the Hugging Face Hub endpoints that list and serve one dataset."""

    files = {
        f"data/{name}.jsonl": b'{"prompt": "%s"}\n' % name.encode()
        for name in ("train-0-of-2", "train-1-of-2", "test-0-of-1")
    }

    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        if "/resolve/main/" in path:
            body = self.files[path.partition("/resolve/main/")[2]]
        elif path.endswith("/tree/main") and "recursive=true" not in self.path.lower():
            body = json.dumps([{"type": "directory", "path": "data", "oid": "0"}]).encode()
        elif "/tree/main" in path:
            entries = [{"type": "directory", "path": "data", "oid": "0"}] if path.endswith("/tree/main") else []
            for name, content in self.files.items():
                entries.append({"type": "file", "path": name, "size": len(content), "oid": "0"})
            body = json.dumps(entries).encode()
        else:
            body = b'{"id": "me/chats"}'
        self.send_response(200)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body)


def test_a_dataset_is_read_from_the_hub():
    script = """
from capt_ray import InputError
from capt_ray.data.rows import open_rows
print(open_rows("hf://datasets/me/chats/data/train-*", "data").read_table().to_pydict())
try:
    open_rows("hf://datasets/me/chats", "data")
except InputError as error:
    print(error)
"""
    with serve_http(MockHubHandler) as url:
        environment = os.environ | {"HF_ENDPOINT": url, "HF_HUB_OFFLINE": "0", "no_proxy": "127.0.0.1"}
        output_lines = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True).splitlines()
    assert output_lines[0] == "{'prompt': ['train-0-of-2', 'train-1-of-2']}"
    assert output_lines[1].startswith("hf://datasets/me/chats contains test and train rows")
