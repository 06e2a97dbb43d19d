"""Real processes, of which one instance is much slower than the others."""

from tests.harness.roles import Roles
from tests.harness.server import wait_for

PREFIX = list(range(100, 612))


def test_a_slow_instance_loses_the_requests_that_share_its_prefix(tmp_path):
    def profile(step_ms):
        (path := tmp_path / f"{step_ms}.yaml").write_text(f"base_ms: {step_ms}")
        return "--engine", "sim", "--profile", path

    with Roles(tmp_path, schedulers=1) as roles:
        roles.scheduler(0, "--policy", "cache-aware")
        gateway = roles.gateway()
        roles.instance(*profile(200))
        roles.wait_until_whole()
        (name,) = gateway.instances()
        stream = gateway.stream(prompt=PREFIX, max_tokens=5000).until(1)
        roles.instance(*profile(20))
        roles.instance(*profile(20))
        roles.wait_until_whole()

        def is_found():
            gateway.complete(prompt=[*PREFIX, 7], max_tokens=12)
            return gateway.instances("slow")

        assert list(wait_for(is_found)) == [name]
        wait_for(lambda: stream.summary["instance"] != name)
        assert stream.summary["attempts"][-1]["reason"] in ("slow", "balance")
        expected = gateway.tokens(prompt=PREFIX, max_tokens=len(stream.tokens) + 5, priority=-1)
        assert stream.until(len(expected)).tokens[: len(expected)] == expected
        stream.leave()
        events = gateway.get("events")["events"]
        assert [event["instance"] for event in events if event["kind"] == "slow"] == [name]
        assert roles.leader().metrics()["instances slow"] == 1
