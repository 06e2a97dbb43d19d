"""A whole cluster whose every link goes through a recording proxy."""

import msgspec

from tests.harness.recording_proxy import RecordingProxy
from tests.harness.roles import Roles

PROMPT = list(range(1000, 1040))


def test_neither_tokens_nor_admin_calls_are_on_the_wire(tmp_path):
    with (
        RecordingProxy() as to_scheduler,
        RecordingProxy() as to_instance,
        Roles(tmp_path, schedulers=1, names=[to_scheduler.address]) as roles,
    ):
        to_scheduler.in_front_of(roles.scheduler(0).address)
        instance = roles.instance("--engine=sim", f"--advertise-address={to_instance.address}")
        to_instance.in_front_of(instance.address)
        gateway = roles.gateway()
        roles.wait_until_whole()

        answer = gateway.tokens(prompt=PROMPT, max_tokens=8, ignore_eos=True)
        refusal = gateway.http.post("/admin/instances/nobody-has-this-id/drain", json={})

        assert len(answer) == 8
        assert (refusal.status_code, "nobody-has-this-id" in refusal.text) == (404, True)
        assert b"control" in to_scheduler.recorded
        assert len(to_instance.recorded) > 1000
        wire = to_scheduler.recorded + to_instance.recorded
        prompt = b"".join(map(msgspec.msgpack.encode, PROMPT[:8]))
        for private in (prompt, b"nobody-has-this-id", b"SmolLM2"):
            assert private not in wire
