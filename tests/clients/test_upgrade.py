"""The manual's upgrade behind nginx, under load."""

import json
import re
import signal
import socket
import subprocess
import threading
from pathlib import Path

import httpx
import pytest
from transformers import AutoTokenizer

from kvferry.models.model import find_model
from tests.harness.server import Server, wait_for
from tests.models import SMOL

PAGE = (Path(__file__).parents[2] / "docs/operating.md").read_text()
ASK = {"prompt": "A ferry", "max_tokens": 60, "temperature": 0, "ignore_eos": True}


class Nginx:
    def __init__(self, folder, upstream):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.address = f"127.0.0.1:{free.getsockname()[1]}"
        self._config = folder / "nginx.conf"
        self._write(upstream)
        self.process = subprocess.Popen(["nginx", "-p", folder, "-e", "stderr", "-c", self._config])

    def switch(self, upstream):
        self._write(upstream)
        self.process.send_signal(signal.SIGHUP)

    def is_up(self):
        with socket.socket() as client:
            return not client.connect_ex(("127.0.0.1", int(self.address.partition(":")[2])))

    def _write(self, upstream):
        block = re.search(r"```nginx\n(.*?)```", PAGE, re.S)[1]
        block = block.replace("127.0.0.1:8080", self.address)
        block = block.replace("http://127.0.0.1:8000", upstream)
        kinds = "client_body", "proxy", "fastcgi", "uwsgi", "scgi"
        paths = " ".join(f"{kind}_temp_path {kind};" for kind in kinds)
        http = f"http {{ access_log off; {paths} {block} }}"
        self._config.write_text(f"daemon off; user root; pid pid; events {{}} {http}")


@pytest.fixture
def other_model(tmp_path):
    """For the sim engine, a tokenizer with one more token is a model with other answers."""
    tokenizer = AutoTokenizer.from_pretrained(find_model(SMOL).folder)
    tokenizer.add_tokens(["<new>"])
    tokenizer.save_pretrained(tmp_path)
    return tmp_path


def test_the_model_is_changed_under_load_and_no_request_fails(tmp_path, other_model):
    flags = "--engine", "sim", "--profile", "pro6000-8b", "--served-model-name", "ferry"
    answers, enough = [], threading.Event()

    def keep_asking(stream):
        while not enough.is_set():
            url = f"http://{nginx.address}/v1/completions"
            reply = old.http.post(url, json=ASK | {"stream": stream}).raise_for_status()
            events = re.findall(r"^data: (\{.*)", reply.text, re.M) if stream else [reply.text]
            answers.append("".join(json.loads(event)["choices"][0]["text"] for event in events))

    def wait_for_more(text):
        count = answers.count(text)
        wait_for(lambda: answers.count(text) >= count + 32 or any(c.done() for c in clients))

    with Server(*flags) as old:
        before, nginx = old.complete(**ASK)["choices"][0]["text"], Nginx(tmp_path, old.url)
        try:
            wait_for(nginx.is_up)
            clients = [old.in_background(keep_asking, stream) for stream in (True, False) * 8]
            wait_for_more(before)
            with Server(*flags, model=other_model) as new:
                after = new.complete(**ASK)["choices"][0]["text"]
                nginx.switch(new.url)
                wait_for_more(after)
                wait_for(lambda: not old.get("requests")["requests"])
                old.process.terminate()
                assert old.process.wait() == 0
                wait_for_more(after)
                enough.set()
                for client in clients:
                    client.result()
            assert httpx.get(f"http://{nginx.address}/admin/instances").status_code == 404
        finally:
            enough.set()
            nginx.process.terminate()
            nginx.process.wait()
    assert before != after
    assert set(answers) == {before, after}
