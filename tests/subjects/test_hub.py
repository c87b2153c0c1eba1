"""What a user is told when a pretrained model cannot be had. The hub here is a local stand-in."""

import os
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

import bench
from bench.subjects.models import hub

LOAD = """
import time
from bench.subjects import hub
time.sleep = lambda seconds: print("waits to retry")
try:
    hub.load("some/model")
except ValueError as error:
    print(error)
"""


def told(port, cache):
    """In a process of its own, since the hub's client reads its address as it is imported."""
    settings = {"HF_ENDPOINT": f"http://127.0.0.1:{port}", "no_proxy": "127.0.0.1"}
    settings |= {"HF_HOME": str(cache), "HF_HUB_CACHE": str(cache), "HF_HUB_OFFLINE": "0"}
    root, environment = Path(bench.__file__).parents[1], os.environ | settings
    command = [sys.executable, "-c", LOAD]
    return subprocess.check_output(command, cwd=root, env=environment, text=True).splitlines()


class Empty(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_response(404)
        self.send_header("X-Error-Code", "RepoNotFound")
        self.end_headers()

    do_GET = do_HEAD

    def log_message(self, *_):
        pass


def test_an_unknown_model(tmp_path):
    with HTTPServer(("127.0.0.1", 0), Empty) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        lines = told(server.server_port, tmp_path)
        server.shutdown()
    why = "there is no such folder, and the hub has no public model of that name"
    assert lines == [f"cannot load hf:some/model: {why}"]


def test_no_network_is_told_without_retries(tmp_path):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        lines = told(deaf.getsockname()[1], tmp_path)
    why = "the hub cannot be reached, and the model is not in its cache"
    assert lines == [f"cannot load hf:some/model: {why}"]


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
