"""What a user is told when a pretrained model cannot be had. The hub here is a local stand-in."""

import socket
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

import bench
from bench.subjects import hub


@pytest.fixture
def point_at(monkeypatch, tmp_path):
    from huggingface_hub import constants

    def point(port):
        address = f"http://127.0.0.1:{port}"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(constants, "ENDPOINT", address)
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)

    return point


class Empty(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_response(404)
        self.send_header("X-Error-Code", "RepoNotFound")
        self.end_headers()

    def log_message(self, *_):
        pass


def test_an_unknown_model(point_at):
    with HTTPServer(("127.0.0.1", 0), Empty) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        point_at(server.server_port)
        with pytest.raises(bench.UsageError, match="hf:no/such: there is no such folder, and the"):
            hub.load("no/such")
        server.shutdown()


def test_no_network_is_told_without_retries(point_at, monkeypatch):
    waits = []
    monkeypatch.setattr(time, "sleep", waits.append)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        point_at(deaf.getsockname()[1])
        with pytest.raises(bench.UsageError, match="the hub cannot be reached, and the model is"):
            hub.load("some/model")
    assert not waits


def test_a_missing_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(bench.UsageError, match=r"need transformers: pip install .*\[hub\]"):
        hub.load("some/model")


def test_a_models_own_code_is_never_run(tmp_path):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = '{"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}'
    (tmp_path / "config.json").write_text(config)
    with pytest.raises(bench.UsageError, match="needs code of its own, which is never run"):
        hub.load(str(tmp_path))
    assert not (tmp_path / "ran").exists()
