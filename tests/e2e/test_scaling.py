"""Units, scaling and restarts, on real processes of the sim engine."""

import json
import signal

import pytest

from tests.harness.load import ENDLESS, assert_undisturbed, lose_a_rank, start_load
from tests.harness.server import Server, kvferry, wait_for


def events(server, kind):
    return [event for event in server.get("events")["events"] if event["kind"] == kind]


def everyone(server):
    return server.get("instances")["instances"]


class TestUnitsOfTwo:
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, tmp_path_factory):
        profile = tmp_path_factory.mktemp("profile") / "slow.yaml"
        profile.write_text("base_ms: 20\nkv_bytes_per_token: 3000000\nlink_gb_per_s: 1\n")
        flags = "--engine", "sim", "--profile", profile, "--instances", 6, "--unit-size", 2
        with Server(*flags) as server:
            yield server

    @pytest.fixture(autouse=True)
    def _whole_again(self, server):
        server.wait_until_idle(instances=6)

    def test_no_request_fails_if_a_destination_dies_during_a_failover(self, server):
        streams = start_load(server, 12, 300)[::-1]
        unit_of = {id: instance["unit"] for id, instance in server.instances().items()}
        stranded = lose_a_rank(server, streams, signal.SIGKILL)
        running = {id: instance["running"] for id, instance in server.instances().items()}
        (failover,) = wait_for(lambda: events(server, "failover"))
        assert "SIGKILL" in failover["reason"]
        assert {unit_of[id] for id in server.instances("broken")} == {failover["instance"]}
        server.signal(next(id for id in server.instances() if running[id]), signal.SIGKILL)
        assert_undisturbed(server, streams)
        assert "failover" in {a["reason"] for s in stranded for a in s.summary["attempts"]}

    def test_a_rolling_restart_under_load_fails_no_request(self, server):
        before, endless = set(server.instances()), server.stream(**ENDLESS).until(1)
        restart = server.in_background(kvferry, "restart", "--url", server.url, "--json")
        wait_for(lambda: len(server.instances()) < 6)
        assert server.post("restart").status_code == 409
        streams = []
        while not restart.done():
            assert len(server.instances()) >= 4
            streams += [stream.finished() for stream in start_load(server, 6, 60)]
        assert set(json.loads(restart.result().stdout)["replaced"]) == before
        assert len(server.instances().keys() - before) == 6
        assert_undisturbed(server, streams)
        assert {a["reason"] for a in endless.summary["attempts"][1:]} == {"drain"}
        endless.leave()

    @pytest.mark.parametrize(
        ("count", "named"), [(3, "multiple of --unit-size"), (0, ">= 1"), (1000, "--max-instances")]
    )
    def test_a_size_that_cant_be_is_refused(self, server, count, named):
        result = kvferry("scale", str(count), "--url", server.url)
        assert (result.returncode, named in result.stderr) == (2, True), result.stderr
        assert len(everyone(server)) == 6

    def test_scaling_in_moves_requests_that_never_end_and_scaling_out_adds_units(self, server):
        streams = [server.stream(**ENDLESS, cache_salt=str(n)).until(20) for n in range(6)]
        assert "Draining" in kvferry("scale", "2", "--url", server.url).stdout
        wait_for(lambda: len(everyone(server)) == 2)
        assert {stream.summary["instance"] for stream in streams} <= server.instances().keys()
        assert {a["reason"] for s in streams for a in s.summary["attempts"][1:]} == {"drain"}
        for stream in streams:
            stream.leave()
        reply = server.post("scale", instances=6)
        assert (reply.status_code, len(reply.json()["starting"])) == (202, 4)
        server.wait_until_idle(instances=6)
        assert [event["reason"] for event in events(server, "scale")] == [
            "6 to 2, as an operator asked",
            "2 to 6, as an operator asked",
        ]


def test_the_autoscaler_follows_the_load_within_its_bounds(sim_flags):
    bounds = "--min-instances", 1, "--max-instances", 2, "--scale-in-delay-s", 1
    with Server(*sim_flags, *bounds, "--max-num-seqs", 2) as server:
        assert len(everyone(server)) == 1
        assert server.post("scale", instances=3).status_code == 400
        streams = [server.stream(**ENDLESS) for _ in range(4)]
        for stream in streams:
            stream.until(1)
        wait_for(lambda: len(server.instances()) == 2)
        for stream in streams[1:]:
            stream.leave()
        wait_for(lambda: len(everyone(server)) == 1)
        assert streams[0].until(len(streams[0].tokens) + 5).error is None
        streams[0].leave()
        assert [event["reason"][:6] for event in events(server, "scale")] == ["1 to 2", "2 to 1"]

        (last,) = server.instances()
        server.post(f"instances/{last}/drain").raise_for_status()
        wait_for(lambda: server.instances().keys() - {last})
