"""The soak's plan, and that each of its checks can fail. tests/soak runs a real one."""

import asyncio
import json
import os
import signal
import subprocess
import sys
from collections import Counter
from copy import deepcopy
from dataclasses import replace
from itertools import islice

import pytest
from aiohttp import web

from kvferry.bench.processes import descendants_of, open_files, own_bytes, thread_count
from kvferry.bench.soak import mix, plan, servers
from kvferry.bench.soak.answers import Choice, Received, difference
from kvferry.bench.soak.client import AdminCallError, SoakClient
from kvferry.bench.soak.cluster import signal_descendant
from kvferry.bench.soak.mix import PlannedRequest
from kvferry.bench.soak.plan import Fault, FaultKind
from kvferry.bench.soak.settings import LoadSettings
from kvferry.bench.soak.standalone import plan as role_plan
from kvferry.bench.soak.standalone.balancer import Balancer
from kvferry.bench.soak.standalone.plan import RoleFault, RoleFaultKind, Situation, Target
from kvferry.bench.soak.verdict import (
    FLAT_BYTES,
    Findings,
    ResourceUse,
    causes,
    left_at_rest,
    own_files,
    unhealed,
)
from kvferry.cli.api_client import ApiClient

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

SERVER = 100
STREAM = PlannedRequest(0, {"prompt": "a", "stream": True})
RIGHT = Received("r", {0: Choice([1, 2, 3], "abc", ["stop"]), 1: Choice([4], "d", ["length"])})
PICKS = [n / 50 for n in range(50)]


def cluster(unit_size=1, units=4):
    idle = dict.fromkeys(("running", "waiting", "blocks_held", "blocks_swapped"), 0)
    ready = {"state": "ready", "role": "mixed"}
    return {
        "queued": 0,
        "instances": [
            {"id": f"i{n}", "unit": f"u{n // unit_size}", "pid": 200 + n, **ready, **idle}
            for n in range(units * unit_size)
        ],
        "gateways": [{"id": "g0", "pid": SERVER, **ready}],
        "scheduler": {"id": "s0", "pid": SERVER, **ready},
        "standby_schedulers": [],
    }


def passing():
    uses = {"server": ResourceUse(300_000_000, 40)}
    found = Findings(faults=Counter(kill=1), early=uses, late=dict(uses), exit_code=0)
    found.count(STREAM, RIGHT, RIGHT)
    assert causes(found) == []
    return found


def targets(kind, status, hit=frozenset()):
    found = (plan.target(Fault(1, kind, 4, pick, 1), status, hit, SERVER) for pick in PICKS)
    return {member and member["id"] for member in found}


def test_a_seed_decides_the_requests_and_the_faults():
    for sample in (lambda seed: mix.requests(seed, 10), lambda seed: plan.faults(seed, 0, 3.5)):
        assert (
            list(islice(sample(1), 30))
            == list(islice(sample(1), 30))
            != list(islice(sample(2), 30))
        )


def test_the_mix_keeps_its_rate_and_has_every_kind_of_request():
    requests = list(islice(mix.requests(0, 20), 1600))
    assert sum(request.gap_s for request in requests) == pytest.approx(80, rel=0.1)
    fields = Counter(field for request in requests for field in request.body)
    for field in "messages", "prompt", "seed", "stop", "n", "priority", "cache_salt":
        assert 0 < fields[field] < len(requests)
    assert all("seed" in request.body for request in requests if request.body["temperature"])
    leaving = {
        (o.body["stream"], bool(o.patience_s), bool(o.leaves_after_tokens)) for o in requests
    }
    assert {(True, True, False), (False, True, False), (True, False, True)} < leaving


def test_faults_come_in_every_kind_and_keep_the_size_in_bounds():
    faults, units = list(islice(plan.faults(3, 0, 3.5), 200)), plan.UNITS
    assert {fault.kind for fault in faults[:9]} == set(FaultKind)
    assert sum(fault.gap_s for fault in faults) < 900
    for fault in faults:
        units += (fault.kind is FaultKind.SCALE_OUT) - (
            fault.kind in (FaultKind.SCALE_IN, FaultKind.REMOVE)
        )
        assert 3 <= fault.units == units <= 5


def test_a_fault_passes_over_the_spared_unit_and_those_that_are_hurt():
    status = cluster(unit_size=2)
    status["instances"][2]["state"] = "starting"
    assert targets(FaultKind.KILL, status, {"i5"}) == {"i6", "i7"}
    assert targets(FaultKind.KILL, status, {"i5", "i6"}) == {None}


def test_the_scheduler_is_signalled_only_if_it_has_a_process_of_its_own():
    status = cluster()
    assert targets(FaultKind.FREEZE, status) == {"i1", "i2", "i3"}
    status["scheduler"]["pid"] = 101
    assert targets(FaultKind.FREEZE, status) == {"s0", "i1", "i2", "i3"}
    assert "s0" not in targets(FaultKind.RESTART, status)


def test_scaling_in_waits_while_it_might_take_the_spared_unit():
    status = cluster()
    for instance in status["instances"]:
        instance["blocks_held"] = 30
    assert not plan.may_scale_in(status)
    status["instances"][2]["blocks_held"] = 10
    assert plan.may_scale_in(status)


def roles(spares=True, hit=(), unit_size=1):
    status = cluster(unit_size)
    status["gateways"].append({"id": "g1", "pid": 101, "state": "ready"})
    status["scheduler"]["pid"] = 102
    status["standby_schedulers"].append({"id": "s1", "pid": 103, "state": "ready"})
    return Situation(status, set(range(300)) - set(hit), 2, SERVER, 200, spares)


def role_hits(now, kinds=role_plan.SIGNALS, targets=Target):
    faults = (RoleFault(1, k, t, pick, 1) for k in kinds for t in targets for pick in PICKS)
    return {(one["id"], kind) for fault in faults for one, kind in role_plan.hits(fault, now)}


def test_every_role_gets_every_signal_and_the_operator_makes_both_calls():
    faults = list(islice(role_plan.faults(0, 0, 3.5), 24))
    assert faults == list(islice(role_plan.faults(0, 0, 3.5), 24))
    assert {fault.target for fault in faults[:6]} == set(Target)
    assert {(fault.kind, fault.target) for fault in faults} == {
        *((kind, target) for kind in role_plan.SIGNALS for target in Target),
        *((kind, Target.INSTANCE) for kind in role_plan.CALLS),
    }


def test_one_process_of_each_role_is_spared_all_but_a_thaw():
    hits = role_hits(roles()) | role_hits(roles(), role_plan.CALLS, [Target.INSTANCE])
    ended = {id for id, kind in hits if kind is not RoleFaultKind.THAW}
    assert ended == {"s1", "g1", "i1", "i2", "i3"}
    assert {id for id, _ in hits} - ended == {"s0", "g0", "i0"}
    assert not {"i0", "i1"} & {id for id, _ in role_hits(roles(unit_size=2))}


def test_at_first_both_schedulers_may_be_killed_and_every_instance_restarted():
    early, kill = roles(spares=False), RoleFaultKind.KILL
    assert role_hits(early, [kill], [Target.SCHEDULERS]) == {("s0", kill), ("s1", kill)}
    assert len(role_hits(early, [RoleFaultKind.RESTART_ALL], [Target.INSTANCE])) == 4


def test_a_fault_waits_while_its_role_is_hurt():
    assert not role_hits(roles(hit={101, 103, 201, 202}))
    assert {id for id, _ in role_hits(roles(hit={101, 102, 201}))} == {"i0", "i2", "i3"}


class FailingGateway:
    def __init__(self, status=503):
        self.status, self.requests = status, 0

    async def send(self, request):
        self.requests += 1
        await asyncio.sleep(0)
        return Received(ending="failed", error="reset")

    async def post(self, *_):
        raise AdminCallError("It failed.", self.status)


@pytest.mark.parametrize(("is_lost", "ending"), [(True, "cut off"), (False, "failed")])
def test_only_the_open_connections_of_a_lost_gateway_may_fail(is_lost, ending):
    async def endings():
        balancer = Balancer([one := FailingGateway(), FailingGateway()])
        sent = [asyncio.create_task(balancer.send(STREAM)) for _ in range(2)]
        await asyncio.sleep(0)
        with balancer.without(one, is_lost=is_lost):
            got = [await balancer.send(STREAM) for _ in range(2)]
        assert one.requests == 1
        got += [await balancer.send(STREAM) for _ in range(2)]
        return [each.ending for each in (*await asyncio.gather(*sent), *got)]

    assert asyncio.run(endings()) == [ending, *["failed"] * 5]


def test_an_admin_call_may_fail_only_for_an_outage():
    balancer = Balancer([gateway := FailingGateway()])
    with pytest.raises(AdminCallError):
        asyncio.run(balancer.post("restart", {}))
    with balancer.admin_outage():
        assert not asyncio.run(balancer.post("restart", {}))
        gateway.status = 500
        with pytest.raises(AdminCallError):
            asyncio.run(balancer.post("restart", {}))


@pytest.mark.parametrize(
    ("ending", "choices", "why"),
    [
        ("answered", {0: Choice([1, 9, 3], "abc", ["stop"])}, "[9, 3] from token 1"),
        ("answered", {0: Choice([1, 2], "abc", ["stop"])}, "[] from token 2"),
        ("answered", {0: Choice([1, 2, 3], "abd", ["stop"])}, "reads 'abd'"),
        ("answered", {0: Choice([1, 2, 3], "abc", ["length"])}, "finishes with ['length']"),
        ("answered", {0: Choice([1, 2, 3], "abc", ["stop", "stop"])}, "finishes"),
        ("answered", {0: Choice([1, 2, 3], "abc")}, "finishes with []"),
        ("answered", {0: RIGHT.choices[0]}, "choice 1 has []"),
        ("answered", {**RIGHT.choices, 2: Choice()}, "a choice 2"),
        ("dropped", {0: Choice([1, 3], "ab")}, "from token 1"),
        ("cut off", {0: Choice([1, 3], "ab")}, "from token 1"),
        ("dropped", {0: Choice([1, 2], "ax")}, "reads 'ax'"),
        ("dropped", {0: Choice([1, 2, 3, 4], "abc")}, "from token 3"),
        ("dropped", {0: Choice([1, 2], "ab", ["stop"])}, "from token 2"),
    ],
)
def test_a_wrong_answer_fails_the_soak(ending, choices, why):
    (found := passing()).count(STREAM, Received("r1", choices, ending), RIGHT)
    (cause,) = causes(found)
    assert cause.startswith("Requests wrong: 1. r1: ")
    assert why in cause


def test_a_client_that_left_needs_only_the_beginning():
    assert difference(Received("r", {0: Choice([1, 2], "a")}, "dropped"), RIGHT) is None
    assert difference(Received(ending="dropped"), RIGHT) is None


@pytest.mark.parametrize("ending", ["failed", "stuck"])
def test_a_request_without_an_end_fails_the_soak(ending):
    (found := passing()).count(STREAM, Received("r1", ending=ending, error="why"), RIGHT)
    assert causes(found) == [f"Requests {ending}: 1. r1: why"]


@pytest.mark.parametrize(
    ("change", "why"),
    [
        ({"late": {"server": ResourceUse(300_000_001 + FLAT_BYTES, 40)}}, "memory of server grew"),
        ({"late": {"server": ResourceUse(300_000_000, 41)}}, "files of server grew from 40 to 41"),
        ({"late": {"i9": ResourceUse(1, 1)}}, "No process was measured"),
        ({"spared": ["server", "gateway g0"]}, "The gateway g0 didn't live through both rests"),
        ({"requests": Counter(dropped=5)}, "No request was answered"),
        ({"faults": Counter()}, "no fault"),
        ({"unprovoked_deaths": {"i3": "it exited"}}, "i3: it exited"),
        ({"logged_errors": ["e"] * 5}, "e; e; e; and 2 more"),
        ({"left_at_rest": ["a block"]}, "a block"),
        ({"left_after_exit": ["a file"]}, "a file"),
        ({"exit_code": -9}, "exit code was -9"),
        ({"cut_short_by": "A drain failed."}, "A drain failed."),
    ],
)
def test_each_other_check_can_fail(change, why):
    (cause,) = causes(replace(passing(), **change))
    assert why in cause


def test_a_gateway_may_grow_by_the_fillers_that_real_requests_replace_and_no_more():
    def grown(by, fillers):
        early, late = ResourceUse(0, 40, 3000), ResourceUse(FLAT_BYTES + by, 40, fillers)
        return causes(replace(passing(), early={"g0": early}, late={"g0": late}))

    assert not grown(2_000_000, fillers=2000)
    assert grown(2_000_001, fillers=2000)
    assert grown(1, fillers=3000)
    warm_up = islice(mix.requests(0, LoadSettings.rate), round(LoadSettings.rate * 300))
    assert mix.fillers_left(sum(request.body.get("n", 1) for request in warm_up), gateways=1) == 0


def test_a_connection_counts_among_open_files_only_once_its_peer_is_dead():
    source, reader = [None] * 10 + [None, 7, 7], [None] * 10 + [None, 7]
    assert own_files({1: source, 2: reader}) == {1: 10, 2: 10}
    assert own_files({1: source}) == {1: 13}


def test_whatever_a_cluster_at_rest_holds_is_named():
    status, pids = cluster(), {200, 201, 202, 203}
    assert left_at_rest(status, [], 4, pids) == unhealed(status, {"i9"}) == []
    for gauge in "running", "waiting", "blocks_held", "blocks_swapped":
        (busy := deepcopy(status))["instances"][1][gauge] = 2
        assert left_at_rest(busy, [], 4, pids) == [f"i1 has 2 {gauge}"]
    assert left_at_rest(status | {"queued": 2}, [{"id": "r", "state": "queued"}], 5, {7}) == [
        "there are 4 instances, not 5",
        "2 requests are queued",
        "r is queued",
        "process 7 belongs to no member",
    ]
    status["instances"][0]["state"] = "broken"
    assert unhealed(status, {"i2"}) == ["i0 is broken", "i2 hasn't been replaced"]


CHUNK = {"id": "r", "choices": [{"index": 0, "text": "a", "token_ids": [1], "finish_reason": None}]}
ERROR = {"error": {"code": "engine_failed", "message": "It broke."}}


@pytest.mark.parametrize(
    ("planned", "status", "events", "ending", "error"),
    [
        (STREAM, 200, [CHUNK, "[DONE]"], "answered", ""),
        (STREAM, 200, [CHUNK], "failed", "without [DONE]"),
        (STREAM, 200, [CHUNK, ERROR, "[DONE]"], "failed", "engine_failed"),
        (STREAM, 422, [], "failed", "HTTP 422"),
        (STREAM, 200, [None], "stuck", "0 tokens"),
        (replace(STREAM, patience_s=0.01), 200, [None], "dropped", ""),
        (replace(STREAM, leaves_after_tokens=1), 200, [CHUNK, None], "dropped", ""),
    ],
)
def test_the_client_tells_how_a_request_ended(planned, status, events, ending, error):
    async def reply(request):
        await (response := web.StreamResponse(status=status)).prepare(request)
        for event in events:
            if event is None:
                await asyncio.Event().wait()
            data = event if isinstance(event, str) else json.dumps(event)
            await response.write(f"data: {data}\n\n".encode())
        return response

    async def ask():
        await (runner := web.ServerRunner(web.Server(reply, handler_cancellation=True))).setup()
        try:
            await web.TCPSite(runner, "127.0.0.1", 0).start()
            url = f"http://127.0.0.1:{runner.addresses[0][1]}"
            async with ApiClient(url) as client:
                return await SoakClient(client, 0.05 if ending == "stuck" else 60).send(planned)
        finally:
            await runner.cleanup()

    got = asyncio.run(ask())
    assert got.ending == ending
    assert error in (got.error or "")


@pytest.fixture
def children():
    two = [subprocess.Popen(["cat"], stdin=subprocess.PIPE) for _ in range(2)]
    yield two
    for child in two:
        child.communicate()


@on_linux
def test_only_a_descendant_of_the_server_is_signalled(children):
    one, other = children
    assert not signal_descendant(other.pid, one.pid, signal.SIGKILL)
    assert not signal_descendant(one.pid, one.pid, signal.SIGKILL)
    assert signal_descendant(os.getpid(), one.pid, signal.SIGTERM)
    assert one.wait() == -signal.SIGTERM


@on_linux
def test_what_a_server_leaves_on_the_machine_is_found(children, tmp_path, monkeypatch):
    monkeypatch.setattr(servers, "_SHM", shm := tmp_path / "shm")
    shm.mkdir()
    (shm / "older").touch()
    footprint = servers.Footprint(tmp_path)
    footprint.note_processes(descendants_of(os.getpid()))
    children[0].kill()
    children[0].wait()
    (shm / "new").touch()
    (footprint.temporary / "folder").mkdir()
    left = set(footprint.left_behind())
    assert {
        f"process {children[1].pid}",
        str(shm / "new"),
        str(footprint.temporary / "folder"),
    } <= left
    assert not {f"process {children[0].pid}", str(shm / "older")} & left

    footprint.logs.mkdir()
    lines = "d t WARNING i1 death", "d t ERROR   It broke", "i1: Traceback (most recent call last):"
    (footprint.logs / "kvferry.log").write_text("\n".join(lines))
    assert footprint.logged_errors() == list(lines[1:])


@on_linux
def test_a_leak_shows_in_what_is_measured():
    leak = "input(); kept = b'x' * 8_000_000, open('/dev/null'); "
    leak += "import threading as t, time; "
    leak += "[t.Thread(target=time.sleep, args=[99], daemon=True).start() for _ in range(9)]; "
    leak += "print(); input()"
    command = [sys.executable, "-Suc", f"print(); {leak}"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as p:
        uses = []
        for _ in range(2):
            p.stdout.readline()
            use = ResourceUse(own_bytes(p.pid), len(open_files(p.pid)), 0, thread_count(p.pid))
            uses.append({"server": use})
            p.stdin.write(b"\n")
    memory, threads, files = causes(replace(passing(), early=uses[0], late=uses[1]))
    assert "memory" in memory
    assert "threads" in threads
    assert "files" in files
