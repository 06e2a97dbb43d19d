import json
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import psutil


@contextmanager
def soaking(folder, *flags):
    """With SIGINT ignored, as a script's background jobs have it."""
    command = ["sh", "-c", 'trap "" INT; exec "$@"', "sh", sys.executable, "-m", "kvferry", "soak"]
    environment = os.environ | {"TMPDIR": str(folder)}
    with psutil.Popen([*command, *flags], env=environment, stdout=subprocess.PIPE) as soak:
        try:
            yield soak
        finally:
            if soak.poll() is None:
                soak.terminate()


def has_frozen_one(soak):
    assert soak.poll() is None
    with suppress(psutil.NoSuchProcess):
        return any(p.status() == psutil.STATUS_STOPPED for p in soak.children(recursive=True))


def test_a_short_soak_meets_every_kind_of_trouble_and_passes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("s")  # short, as sockets' paths go below it
    with soaking(folder, "--duration-s", "45", "--seed", "43", "--json") as soak:
        found = json.loads(soak.communicate()[0])
    assert (found["causes"], soak.returncode) == ([], 0)
    assert {"kill", "freeze", "drain and restart", "scale out"} <= found["faults"].keys()
    assert {"crash", "drain", "manual"} <= found["moves"].keys()
    assert len(found["drops"]) == 3
    assert found["finishes"].keys() == {"stop", "length"}
    assert all(found["pressure"].values())
    assert "server" in found["late"]
    assert not list(folder.iterdir())


def test_roles_that_stand_alone_are_all_disturbed_and_all_judged(tmp_path_factory):
    folder = tmp_path_factory.mktemp("s")
    load = "--duration-s=15", "--fault-gap-s=1.5", "--rate=6", "--seed=17953"
    with soaking(folder, "--standalone", *load, "--json") as soak:
        found = json.loads(soak.communicate()[0])
    assert (found["causes"], soak.returncode) == ([], 0)
    hit = {fault.partition(":")[0] for fault in found["faults"]}
    assert {"instance", "gateway", "both schedulers"} <= hit
    assert {name.split()[0] for name in found["late"]} == {"scheduler", "gateway", "instance"}
    assert not list(folder.iterdir())


def test_ctrl_c_leaves_nothing_behind_even_while_a_process_is_frozen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("s")
    with soaking(folder, "--duration-s", "300", "--seed", "43") as soak:
        while not has_frozen_one(soak):
            time.sleep(0.2)
        started = soak.children(recursive=True)
        soak.send_signal(signal.SIGINT)
        assert soak.wait() == 130
    assert not [process for process in started if process.is_running()]
    assert not list(folder.iterdir())
