"""Real `kvferry scheduler`, `gateway` and `instance` processes, started by hand."""

import json
import shutil
import signal
import socket
import subprocess
from contextlib import suppress

import httpx
import numpy
from safetensors.numpy import save_file

from kvferry.models.model import find_model
from tests.harness.server import KVFERRY, Client, wait_for
from tests.models import SMOL


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def copy_smol(folder, added_token=None):
    """Without weights. For the sim engine, one more token is as good as other weights."""
    without_weights = shutil.ignore_patterns("*.safetensors", "onnx")
    shutil.copytree(find_model(SMOL).folder, folder, ignore=without_weights)
    if added_token:
        config = json.loads((file := folder / "tokenizer_config.json").read_bytes())
        added = config["added_tokens_decoder"]
        added[find_model(str(folder)).vocab_size] = added["0"] | {"content": added_token}
        file.write_text(json.dumps(config))
    return folder


def save_sim_adapter(folder, value):
    """For SmolLM2 on the sim engine, which only digests it. It needs no torch."""
    folder.mkdir()
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 1}))
    name = "base_model.model.model.layers.0.self_attn.q_proj.lora_{}.weight"
    shapes = {"A": (1, 576), "B": (576, 1)}
    tensors = {name.format(x): numpy.full(shape, value, "float32") for x, shape in shapes.items()}
    save_file(tensors, folder / "adapter_model.safetensors")
    return folder


class Role(Client):
    """One process, and a client for its port."""

    def __init__(self, name, arguments, port, log, host="127.0.0.1", **popen):
        super().__init__((), SMOL, None, True)
        self.name, self.arguments, self.address = name, arguments, f"{host}:{port}"
        self._log, self._popen = log, popen
        self._connect_to(f"http://{self.address}")
        self.start()

    def start(self):
        with self._log.open("ab") as log:
            command = [KVFERRY, self.name, *map(str, self.arguments)]
            self.process = subprocess.Popen(command, stderr=log, **self._popen)
        self.pid = self.process.pid

    @property
    def log(self):
        return self._log.read_text()

    @property
    def is_ready(self):
        assert self.process.poll() is None, self.log
        with suppress(httpx.TransportError):
            return self.http.get("/ready").is_success
        return False

    def models(self):
        return [card["id"] for card in self.http.get("/v1/models").json()["data"]]

    def send(self, number):
        self.process.send_signal(number)

    def kill(self):
        self.send(signal.SIGKILL)
        self.process.wait()


class Roles:
    """All that it has started are killed at the end."""

    def __init__(self, folder, schedulers=2, common=(), names=None, **popen):
        self.secret = folder / "secret"
        self.secret.write_text("0123456789abcdef" * 2)
        self.ports = [free_port() for _ in range(schedulers)]
        names = names or [f"127.0.0.1:{port}" for port in self.ports]
        self._join = [f"--scheduler={name}" for name in names]
        self._folder, self._common, self._popen = folder, common, popen
        self.all = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for role in self.all:
            role.kill()
            print(f"--- {role.name} at {role.address}\n{role.log}")

    def of(self, name):
        return [role for role in self.all if role.name == name and role.process.poll() is None]

    def scheduler(self, number, *flags, host="127.0.0.1"):
        port = self.ports[number]
        return self._start("scheduler", port, "--listen", f"{host}:{port}", *flags, host=host)

    def gateway(self, *flags):
        return self._start("gateway", port := free_port(), "--port", port, *self._join, *flags)

    def instance(self, *flags, model=SMOL, host="127.0.0.1"):
        listen = "--listen", f"{host}:{(port := free_port())}"
        return self._start("instance", port, model, *listen, *self._join, *flags, host=host)

    def wait_until_whole(self, instances=None):
        """Every living role is ready, and every gateway sees all the others."""
        living = [role for role in self.all if role.process.poll() is None]
        wait_for(lambda: all(role.is_ready for role in living), within_s=280)

        def sees_all(gateway):
            reply = gateway.http.get("/admin/instances")
            if not reply.is_success:
                return False
            status = reply.json()
            states = [one["state"] for one in status["instances"] + status["gateways"]]
            count = (instances or len(self.of("instance"))) + len(self.of("gateway"))
            schedulers = 1 + len(status["standby_schedulers"])
            return states == ["ready"] * count and schedulers == len(self.of("scheduler"))

        wait_for(lambda: all(map(sees_all, self.of("gateway"))))

    def with_pid(self, pid):
        return next(role for role in self.all if role.pid == pid)

    def leader(self):
        return self.with_pid(self.of("gateway")[0].get("instances")["scheduler"]["pid"])

    def instance_of(self, gateway, stream):
        return self.with_pid(gateway.instances()[stream.summary["instance"]]["pid"])

    def _start(self, name, port, *arguments, host="127.0.0.1"):
        arguments = *arguments, "--cluster-secret-file", self.secret, *self._common
        log = self._folder / f"{name}-{len(self.all)}.log"
        self.all.append(Role(name, arguments, port, log, host, **self._popen))
        return self.all[-1]
