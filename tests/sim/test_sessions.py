"""Sessions in a closed loop, and the links, host memory and store that their KV goes through."""

import json
from collections import defaultdict
from dataclasses import replace
from itertools import pairwise

import msgspec
import pytest

from kvferry.bench.policy.sessions import SessionPoint, SessionResults, Trial, TrialResult
from kvferry.engines.settings import EngineSettings
from kvferry.engines.sim.profile import BUILT_IN
from kvferry.observe.records import Arrival, Record, encode
from kvferry.protocol.errors import UsageError
from kvferry.simulator.bandwidth import Copy, DataLink
from kvferry.simulator.clock import Clock
from kvferry.simulator.instance import VirtualInstance
from kvferry.simulator.replay import Scenario, replay
from kvferry.simulator.store import VirtualStoreSettings
from kvferry.simulator.workloads.figures import RunMetrics, end_s
from kvferry.simulator.workloads.session_files import read_sessions
from kvferry.simulator.workloads.sessions import SessionPlayer, SessionWorkload, sessions_within
from kvferry.simulator.workloads.settings import GoalSettings, Window
from kvferry.simulator.workloads.traces import read_trace
from kvferry.simulator.world import WorldSettings
from tests.harness.sessions import turn, write_session

PROFILE = msgspec.structs.replace(BUILT_IN["a10-7b"], kv_blocks=200, link_gb_per_s=10)
STORE = VirtualStoreSettings(kv_store_gb=100)
SWAP = EngineSettings(preemption_mode="swap", swap_blocks=2000)


def scenario(folder, slots, duration_s, instances=1, policy="cache-aware", **world):
    sessions = SessionWorkload(read_sessions(folder), slots, duration_s, max_think_s=5)
    return Scenario([], instances, WorldSettings(PROFILE, policy, **world), sessions=sessions)


def by_session(records):
    sessions = defaultdict(list)
    for record in records:
        sessions[record.session].append(record)
    return sessions


@pytest.fixture
def folder(tmp_path):
    for name, tokens in ("a", 640), ("b", 900), ("c", 1100):
        turns = [turn(tokens + 70 * n, 21 + n, think_time=1.3 * n) for n in range(4)]
        write_session(tmp_path / f"{name}.json", *turns)
    return tmp_path


def test_a_turn_arrives_its_think_time_after_the_last_one_ended(tmp_path):
    turns = turn(128), turn(200, 0, think_time=2), turn(300, think_time=999), turn(400)
    write_session(tmp_path / "one.json", *turns)
    records = replay(scenario(tmp_path, 1, 10)).records[:5]
    pauses = [b.arrival_s - end_s(a) for a, b in pairwise(records)]
    assert pauses == pytest.approx([2, 5, 0, 0], abs=1e-5)
    assert [(r.session, r.output_tokens, r.cached_tokens) for r in records] == [
        (0, 5, 0),
        (0, 1, 128),
        (0, 5, 192),
        (0, 5, 256),
        (1, 5, 0),
    ]


def test_a_subagent_runs_beside_its_session_which_ends_only_with_both(tmp_path):
    subagent = {"type": "subagent", "requests": [turn(70, 100), turn(80, 100)]}
    write_session(tmp_path / "one.json", turn(128), subagent, turn(200, think_time=1))
    first, sub, second, last_sub, following = replay(scenario(tmp_path, 1, 7)).records[:5]
    assert [r.prompt_tokens for r in (first, sub, second, last_sub)] == [128, 70, 200, 80]
    assert sub.arrival_s < second.arrival_s < end_s(second) < end_s(sub)
    assert (following.session, following.arrival_s) == (1, pytest.approx(end_s(last_sub)))


def test_each_slot_plays_the_same_sessions_however_fast_they_are_served(folder):
    def played(**changes):
        run = scenario(folder, 6, 40)
        sessions = by_session(replay(replace(run, **changes)).records)
        return {number: turns[0].prompt_tokens for number, turns in sessions.items()}

    slow, fast = played(), played(instances=3)
    assert len(fast) > len(slow) > 6
    assert slow.items() <= fast.items()
    assert played(sessions=SessionWorkload(read_sessions(folder), 6, 40, 5, seed=2)) != slow


def test_a_failed_turn_is_followed_by_a_pause(folder):
    player = SessionPlayer(SessionWorkload(read_sessions(folder), 1, 60, max_think_s=0))
    (following,) = player.on_ended(*player.start(), 3.0, failed=True)
    assert following.arrival.arrival_s == 4


def test_the_records_of_sessions_are_a_trace_with_the_same_shared_prefixes(folder):
    run = scenario(folder, 2, 30)
    records = replay(run).records
    (file := folder / "records.jsonl").write_bytes(encode(records))
    again = replay(Scenario(read_trace(file), 1, run.settings)).records
    assert [r.cached_tokens for r in again] == [r.cached_tokens for r in records]
    assert {turns[0].cached_tokens for turns in by_session(records).values()} == {0}


def test_a_prompt_is_the_same_whether_or_not_it_is_copied_from_an_earlier_one():
    arrivals = [
        Arrival(0, tokens, 1, 0, ids, 4)
        for tokens, ids in ((3, (1,)), (10, (1, 2, 3)), (14, (1, 2, 3)), (7, (1, 2)), (9, (1, 5)))
    ]
    for earlier in arrivals:
        for later in arrivals:
            assert later.prompt(1, "s", (earlier, earlier.prompt(0, "s"))) == later.prompt(1, "s")


def test_a_turn_that_finishes_after_the_window_counts_in_the_times_but_not_the_throughput():
    def record(arrival_s, ttft_s):
        return Record.of(Arrival(arrival_s, 9, 1), "p", 1, ttft_s=ttft_s, latency_s=ttft_s)

    records = [record(0, 1), record(1, 150), record(101, 1), record(199, 99)]
    figures = RunMetrics.of(records, GoalSettings(), Window(100, 200))
    assert (figures.turns_per_s, figures.ttft_s.mean, figures.longest_wait_s) == (0.02, 50, 150)


@pytest.mark.parametrize(
    ("tier", "world"), [("host", {"engine": SWAP}), ("store", {"store": STORE})]
)
def test_a_tier_behind_the_device_saves_computing_and_takes_time(folder, tier, world):
    plain, tiered = (replay(scenario(folder, 6, 30, **w)).records for w in ({}, world))
    before, after = (RunMetrics.of(records, GoalSettings()) for records in (plain, tiered))
    assert tier not in before.prompt_tokens
    assert after.cached > before.cached + 0.2
    assert sum(after.prompt_tokens.values()) == sum(r.prompt_tokens for r in tiered)
    gb_per_s = PROFILE.swap_gb_per_s if tier == "host" else PROFILE.link_gb_per_s
    loaded = [record for record in tiered if tier in record.tiers]
    assert loaded
    for record in loaded:
        assert record.ttft_s > record.tiers[tier] * PROFILE.kv_bytes_per_token / gb_per_s / 1e9


@pytest.mark.parametrize("policy", ["cache-aware", "ferry"])
def test_skipping_ahead_holds_for_sessions_too(folder, policy):
    run = scenario(folder, 5, 20, 2, policy)
    quick, slow = replay(run).records, replay(run, kind=VirtualInstance).records
    for ours, theirs in zip(quick, slow, strict=True):
        assert (ours.session, ours.tiers) == (theirs.session, theirs.tiers)
        assert end_s(ours) == pytest.approx(end_s(theirs), abs=0.05)


def test_copies_share_each_link_whichever_way_they_go():
    clock, ended = Clock(), {}
    a, b, c, d, e = (DataLink(1) for _ in range(5))
    for name, links, gb in ("out", [a, b], 1), ("in", [c, a], 3), ("apart", [d, e], 1):
        Copy(clock, links, gb * 10**9, lambda name=name: ended.setdefault(name, clock.now))
    while len(ended) < 3:
        clock.advance()
    assert ended == pytest.approx({"apart": 1, "out": 2, "in": 4})


@pytest.mark.parametrize(
    ("fault", "from_store"), [(None, 496), ("down", 0), ("small", 160), ("slow", 112)]
)
def test_another_instance_loads_what_the_store_can_give_and_the_output_is_right(
    make_world, fault, from_store
):
    size_gb = (41.5 if fault == "small" else 1000) * PROFILE.block_bytes / 1e9
    world = make_world("a", store={"kv_store_gb": size_gb})
    world.assert_all_finish_undisturbed(first := world.submit(500, 3))
    world.run_for(1)
    world.assert_all_finish_undisturbed(world.submit(500, 3))  # Each fills 31 blocks.
    world.run_for(1)
    world.instances["a"].kill()
    world.add_instance("b")
    world.store.is_up = fault != "down"
    if fault == "slow":  # An instance that knows nothing yet gives a load 15 s.
        world.store.data_link.gb_per_s = 7.5 / 15 * PROFILE.block_bytes / 1e9
    world.assert_all_finish_undisturbed(second := world.submit(prompt=first.request.prompt))
    assert second.attempts[-1].tiers.get("store", 0) == from_store


def test_the_recorded_sessions_are_all_read(data):
    sessions = read_sessions(data / "traces" / "claude-code")
    assert (len(sessions), len(sessions_within(sessions, 200_000))) == (90, 73)
    assert sum(len(session.turns) for session in sessions) == 2833
    with pytest.raises(UsageError, match="No session fits in a context of 99 tokens"):
        sessions_within(sessions, 99)


def test_other_files_and_encodings_change_nothing(folder):
    clean = read_sessions(folder)
    for name, encoding in ("a.json", "utf-8-sig"), ("b.json", "utf-16"):
        (folder / name).write_text((folder / name).read_text(), encoding)
    for name, text in ("README.md", "# x"), ("._a.json", "\0"), ("stats.json", '{"files": 3}'):
        (folder / name).write_text(text)
    write_session(folder / "empty.json")
    assert read_sessions(folder) == clean


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "has no sessions"),
        ('{"block_size": 64, "requests": [{"in"', "bad.json .* truncated"),
        ({"requests": []}, "bad.json .* `block_size`"),
        ({"block_size": 64, "requests": [{"input": 5}]}, r"requests\[0\]` needs in, out"),
        ({"block_size": 64, "requests": [turn(9, think_time=-1)]}, r"\[0\].think_time"),
        ({"block_size": 512, "requests": [turn(640)]}, "10 hash_ids for 640 tokens"),
    ],
)
def test_a_bad_session_file_is_refused_with_its_cause(tmp_path, content, cause):
    if content:
        text = content if isinstance(content, str) else json.dumps(content)
        (tmp_path / "bad.json").write_text(text)
    with pytest.raises(UsageError, match=cause):
        read_sessions(tmp_path)


def test_the_benchmark_holds_ferry_to_the_best_rival_at_each_point():
    record = Record.of(Arrival(0, 9, 1), "p", 1, ttft_s=1.0, latency_s=1.0, worst_gap_s=1.0)
    base = RunMetrics.of([record], GoalSettings())
    light, heavy = SessionPoint(24), SessionPoint(80)
    rates = {light: (0.9, 1, 0.5), heavy: (3, 1, 2)}
    runs = {
        Trial(point, policy, 1): TrialResult(replace(base, turns_per_s=rate), 100)
        for point in rates
        for policy, rate in zip(("ferry", "dynamo", "llm-d"), rates[point], strict=True)
    }
    runs[Trial(light, "ferry", 1, restarts=True)] = TrialResult(base, 125)
    rows = SessionResults(runs).tables()["targets"]
    verdicts = [(row["figure"], round(row["times better"], 2), row["met"]) for row in rows]
    assert verdicts[:2] == [("turns/s, at worst (24)", 0.9, False), ("turns/s (80)", 1.5, True)]
    assert [verdict[1:] for verdict in verdicts[-2:]] == [(180, True), (0.8, False)]
