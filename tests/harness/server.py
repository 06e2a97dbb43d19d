"""A real `kvferry serve` process, and a client for it."""

import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from http.client import HTTPResponse
from pathlib import Path

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

from tests.models import SMOL

KVFERRY = str(Path(sys.executable).with_name("kvferry"))


def wait_for(condition, within_s=120):
    """A costly condition is checked less often, to leave the cores to what is waited for."""
    deadline = time.monotonic() + within_s
    while True:
        cpu_s = time.thread_time()
        if result := condition():
            return result
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01 + min(0.1, 5 * (time.thread_time() - cpu_s)))


def command_of(process):
    """Empty if it has ended since it was listed."""
    try:
        return process.cmdline()
    except psutil.NoSuchProcess:
        return []


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def kvferry(*args):
    return subprocess.run([KVFERRY, *args], capture_output=True, text=True, check=False)


def succeed(*args):
    """Run a command that must succeed, and return what it prints."""
    result = kvferry(*map(str, args))
    assert result.returncode == 0, result.stderr
    return result.stdout


def environment_with(folder, **variables):
    """This process's environment, in which the modules of `folder` come before all others."""
    paths = os.pathsep.join(filter(None, (str(folder), os.environ.get("PYTHONPATH"))))
    return os.environ | {"PYTHONPATH": paths} | variables


def raw_post(path, body, length=None):
    content = json.dumps(body)
    head = f"POST {path} HTTP/1.1\r\nHost: x\r\nContent-Length: {length or len(content)}\r\n\r\n"
    return (head + content).encode()


def reply_on(client):
    (response := HTTPResponse(client)).begin()
    return response.status, response.read()


def refusal_on(client):
    status, body = reply_on(client)
    return status, json.loads(body)["error"]["message"]


class Client:
    """The calls that tests make to a running server. A subclass starts the server."""

    def __init__(self, flags, model, key, verify):
        self.model = model and str(model)  # With None, a config lists the models.
        self._arguments = ["serve", *filter(None, [self.model]), "--port", "0", *map(str, flags)]
        self._key, self._verify = key, verify
        self._threads = ThreadPoolExecutor(64)

    def _connect_to(self, url):
        self.url = url
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        # Each call has a new connection, and so may reach any gateway.
        limits = httpx.Limits(max_keepalive_connections=0)
        self.http = httpx.Client(
            base_url=url,
            headers=headers,
            timeout=200,
            limits=limits,
            trust_env=False,
            verify=self._verify,
        )

    @cached_property
    def openai(self):
        import openai  # It takes seconds, and most suites have no use for it.

        return openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)

    @cached_property
    def anthropic(self):
        import anthropic  # It is as slow to import.

        return anthropic.Anthropic(base_url=self.url, api_key="none", max_retries=0, timeout=120)

    def get(self, path):
        return self.http.get(f"/admin/{path}").raise_for_status().json()

    def post(self, path, **body):
        return self.http.post(f"/admin/{path}", json=body)

    def instances(self, state="ready"):
        return {i["id"]: i for i in self.get("instances")["instances"] if i["state"] == state}

    def metrics(self):
        """Each sample under its name and its labels' values, and their sum under the name."""
        found = Counter()
        for family in text_string_to_metric_families(self.http.get("/metrics").text):
            for name, labels, value, *_ in family.samples:
                name = name.removeprefix("kvferry_")
                found[name] += value
                if labels:
                    found[" ".join([name, *labels.values()])] = value
        return found

    def gateways(self):
        return {g["id"]: g for g in self.get("instances")["gateways"] if g["state"] == "ready"}

    def signal(self, instance, number):
        os.kill(pid := self.instances()[instance]["pid"], number)
        return pid

    def wait_until_idle(self, instances=2):
        def is_idle():
            ready = self.instances().values()
            held = any(i["blocks_held"] or i["running"] for i in ready)
            return len(ready) == instances and not held and not self.get("requests")["requests"]

        wait_for(is_idle, within_s=280)

    def complete(self, **body):
        body = {"temperature": 0, "return_token_ids": True} | body
        response = self.http.post("/v1/completions", json=body)
        assert response.status_code == 200, response.text
        return response.json()

    def tokens(self, **body):
        return self.complete(**body)["choices"][0]["token_ids"]

    def stream(self, **body):
        return Stream(self, {"temperature": 0, "return_token_ids": True, "stream": True} | body)

    def connect(self, data=b""):
        """A bare socket, with a small window, that has sent `data`."""
        client = socket.socket()
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        client.settimeout(200)
        client.connect(("127.0.0.1", httpx.URL(self.url).port))
        client.sendall(data)
        return client

    def open_connections(self):
        found = psutil.Process(self.pid).net_connections("tcp")
        return {one.raddr.port for one in found if one.raddr}

    def in_background(self, function, *args, **kwargs):
        return self._threads.submit(function, *args, **kwargs)


class Server(Client):
    """A `kvferry serve` process. It is killed at the end."""

    def __init__(self, *flags, model=SMOL, program=KVFERRY, key=None, verify=True, **popen):
        super().__init__(flags, model, key, verify)
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen([program, *self._arguments], stderr=self._log, **popen)
        self.pid = self.process.pid

    def __enter__(self):
        def announced():
            assert self.process.poll() is None, self.log
            return re.search(r"Serving .* at (http\S+)", self.log)

        try:
            self._connect_to(wait_for(announced, within_s=600)[1])
        except BaseException:
            self.process.kill()
            raise
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        print(self.log)

    @property
    def log(self):
        return Path(self._log.name).read_text()


class Stream:
    """A streamed text completion, read in the background."""

    def __init__(self, server, body):
        self.body, self.id, self.error, self.finish = body, None, None, None
        self.tokens, self.logprobs, self.text, self.comments = [], [], "", 0
        self._server, self._leaving = server, False
        self._reading = server.in_background(self._read)

    def _read(self):
        with self._server.http.stream("POST", "/v1/completions", json=self.body) as response:
            assert response.status_code == 200, response.read()
            for line in response.iter_lines():
                if self._leaving:
                    return
                self.comments += line.startswith(":")
                if line.startswith("data: {"):
                    self._take(json.loads(line.removeprefix("data: ")))

    def _take(self, chunk):
        self.error = chunk.get("error")
        for choice in chunk.get("choices", []):
            self.id, self.finish = chunk["id"], choice["finish_reason"]
            self.text += choice["text"]
            self.logprobs += (choice.get("logprobs") or {}).get("token_logprobs", [])
            self.tokens += choice["token_ids"]

    def until(self, tokens):
        wait_for(lambda: len(self.tokens) >= tokens or self._reading.done())
        assert len(self.tokens) >= tokens, self._reading.result()
        return self

    def finished(self):
        self._reading.result()
        return self

    def leave(self):
        self._leaving = True
        with suppress(httpx.HTTPError):
            self._reading.result()

    @property
    def summary(self):
        return self._server.get(f"requests/{self.id}")
