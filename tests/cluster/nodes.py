"""Ray nodes in network namespaces. The head is in that of the tests, which has no way out."""

import os
import shutil
import site
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil

from tests.harness.server import wait_for

HEAD, WORKER = "10.77.0.1", "10.77.0.2"
ADDRESS = f"{HEAD}:6379"
RAY = str(Path(sys.executable).with_name("ray"))


def shell(script, *prefix):
    subprocess.run([*prefix, "sh", "-ec", script], check=True)


class Nodes:
    """Each has 2 CPUs and 2 GPUs, as far as Ray knows."""

    def __enter__(self):
        self._folder = Path(tempfile.mkdtemp(prefix="ray"))
        (self._folder / "ray_bootstrap_config.yaml").write_text("{}")
        self._environment = os.environ | {
            "HOME": str(self._folder),
            "PYTHONUSERBASE": site.getuserbase(),
            "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME", str(Path.home() / ".cache")),
            "RAY_USAGE_STATS_ENABLED": "0",
        }
        self._holder = subprocess.Popen(["unshare", "--net", "sleep", "infinity"])
        wait_for(lambda: psutil.Process(self._holder.pid).name() == "sleep")
        self.on_worker = "nsenter", f"--target={self._holder.pid}", "--net"
        shell(f"""
            ip link add head type veth peer name worker netns {self._holder.pid}
            ip address add {HEAD}/24 dev head
            ip link set head up""")
        shell(f"ip address add {WORKER}/24 dev worker; ip link set lo up", *self.on_worker)
        self.set_link("up")
        self._head = self._start(
            (), HEAD, "--head", "--include-dashboard=false", f"--temp-dir={self._folder}"
        )
        self.start_worker()
        return self

    def __exit__(self, *_):
        for process in (self._worker, self._head):
            kill_tree(process)
        shell("ip link delete head")
        kill_tree(self._holder)
        shutil.rmtree(self._folder, ignore_errors=True)

    def start_worker(self):
        self._worker = self._start(self.on_worker, WORKER, f"--address={ADDRESS}")

    def kill_worker(self):
        kill_tree(self._worker)

    def set_link(self, state):
        """Its packets vanish, with no error for the head."""
        shell(f"ip link set worker {state}", *self.on_worker)

    def leftovers(self):
        """The living actors and placement groups, as Ray lists them."""
        script = f"""
import ray
ray.init("{ADDRESS}", logging_level="error")
print([a["Name"] for a in ray._private.state.actors().values() if a["State"] != "DEAD"]
    + [g["state"] for g in ray.util.placement_group_table().values() if g["state"] != "REMOVED"])"""
        return subprocess.check_output([sys.executable, "-c", script], text=True).strip()

    def _start(self, prefix, address, *flags):
        log = self._folder / f"{address}.log"
        command = [RAY, "start", "--block", f"--node-ip-address={address}", *flags]
        command += ["--num-cpus=2", "--num-gpus=2", '--resources={"TPU": 0}']
        command += ["--object-store-memory=200000000"]
        process = subprocess.Popen(
            [*prefix, *command],
            stdout=log.open("w"),
            stderr=subprocess.STDOUT,
            env=self._environment | {"PYTHONUNBUFFERED": "1"},
        )
        wait_for(lambda: "runtime started" in log.read_text() or process.poll() is not None)
        assert process.poll() is None, log.read_text()
        return process


def kill_tree(process):
    with suppress(psutil.NoSuchProcess):
        family = [parent := psutil.Process(process.pid), *parent.children(recursive=True)]
        for act in (psutil.Process.suspend, psutil.Process.kill):  # None may see another die.
            for member in family:
                with suppress(psutil.NoSuchProcess):
                    act(member)
    process.wait()
