"""Schedulers and upstreams that are found by a DNS name, in a hosts file that changes."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.harness.roles import Roles, free_port
from tests.harness.server import Server, is_gone, wait_for
from tests.harness.upstream import Upstream

SHORT = {"prompt": "Hi", "max_tokens": 3}


@pytest.fixture
def point(tmp_path):
    """The suite has mounts of its own, and a bound file can be rewritten in place."""
    own, hosts = Path("/etc/hosts").read_text(), tmp_path / "hosts"
    hosts.write_text(own)
    subprocess.run(["mount", "--bind", hosts, "/etc/hosts"], check=True)

    def point(**names):
        lines = (f"{address} {name}.test\n" for name in names for address in names[name])
        with hosts.open("r+") as file:
            file.write(f"{own}\n{''.join(lines)}".ljust(len(own) + 1000))

    yield point
    subprocess.run(["umount", "/etc/hosts"], check=True)


@pytest.fixture
def upstreams():
    port, script = free_port(), Path(__file__).parents[1] / "harness" / "stand_in.py"

    def at(host):
        upstream = Upstream(lambda _: [sys.executable, script, "openai", f"{host}:{port}"])
        upstream.url = f"http://{host}:{port}"
        return upstream

    with at("127.0.0.2") as one, at("127.0.0.3") as other:
        yield f"dns+http://models.test:{port}", one.url, other.url


def urls(server):
    return sorted(
        one["upstream"] for one in server.get("instances")["instances"] if one["state"] == "ready"
    )


def test_roles_follow_the_names_of_schedulers_and_upstreams(point, upstreams, tmp_path):
    name, one, other = upstreams
    port = free_port()
    with Roles(tmp_path, names=[f"schedulers.test:{port}"]) as roles:
        roles.ports = [port, port]
        gateway = roles.gateway()
        roles.instance("--engine", "remote", "--upstream", name)
        first = roles.scheduler(0, host="127.0.0.4")
        wait_for(lambda: "Can't resolve schedulers.test" in gateway.log)
        point(schedulers=["127.0.0.4"], models=["127.0.0.2"])
        roles.wait_until_whole()
        assert urls(gateway) == [one]

        roles.scheduler(1, host="127.0.0.5")
        point(schedulers=["127.0.0.4", "127.0.0.5"], models=["127.0.0.2", "127.0.0.3"])
        roles.wait_until_whole(instances=2)
        first.kill()
        point(schedulers=["127.0.0.5"], models=["127.0.0.3"])
        assert len(gateway.tokens(**SHORT)) == 3
        wait_for(lambda: urls(gateway) == [other])


def test_serve_follows_the_name_of_its_upstreams(point, upstreams):
    name, one, other = upstreams
    point(models=["127.0.0.2"])
    with Server("--engine", "remote", "--upstream", name) as server:
        assert urls(server) == [one]
        point(models=["127.0.0.3"])
        wait_for(lambda: urls(server) == [other])
        assert len(server.tokens(**SHORT)) == 3


def test_serve_takes_back_an_address_that_returns_while_it_drains(point, upstreams):
    name, one, other = upstreams
    point(models=["127.0.0.2"])
    with Server("--engine", "remote", "--upstream", name) as server:
        (old,) = server.instances()
        pid = server.signal(old, signal.SIGSTOP)
        stream = server.stream(**SHORT)
        wait_for(lambda: server.get("requests")["requests"])
        point(models=["127.0.0.3"])
        wait_for(lambda: any(event["kind"] == "drain" for event in server.get("events")["events"]))
        point(models=["127.0.0.2", "127.0.0.3"])
        wait_for(lambda: is_gone(pid) and urls(server) == [one, other])
        assert not stream.finished().error
