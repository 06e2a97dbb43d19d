"""What instances learn of their own speed, and the scheduler of its conversations."""

import random

import pytest

from kvferry.engines.sim.profile import BUILT_IN
from kvferry.engines.step_engine import Chunk
from kvferry.instance.batching.cost_meter import CostMeter
from kvferry.protocol.types import IdlePrefix, SamplingParams
from kvferry.scheduler.cache.turn_gaps import TurnGaps

PROFILE = BUILT_IN["pro6000-8b"]


def chunk(start, count):
    return Chunk([], start, start + count, [], start + count * (count > 1), SamplingParams(1))


def test_the_meter_learns_a_profile_from_noisy_steps():
    meter, noise = CostMeter(), random.Random(0)
    for _ in range(2000):
        batch = [chunk(noise.randint(100, 150_000), 1) for _ in range(noise.randint(1, 4))]
        batch += [chunk(noise.randint(0, 150_000), noise.randint(40, 2000))] * noise.randint(0, 1)
        meter.note_step(batch, PROFILE.step_s(batch) * noise.uniform(0.8, 1.2))
    assert meter.costs.decode_s(200_000) == pytest.approx(0.029, rel=0.1)
    assert meter.costs.prefill_s(0, 100_000) == pytest.approx(15, rel=0.1)
    assert meter.costs.prefill_s(99_000, 100_000) == pytest.approx(0.267, rel=0.1)


def test_steps_that_are_all_alike_give_no_slope():
    meter, noise = CostMeter(), random.Random(0)
    for context in range(1000, 1100):
        meter.note_step([chunk(context, 1)], noise.uniform(0.01, 0.03))
    assert meter.costs.decode_s(10**6) == pytest.approx(0.02, rel=0.3)


def test_the_meter_follows_a_change_of_speed():
    meter = CostMeter()
    for duration_s in [0.01] * 100 + [0.05] * 100:
        meter.note_step([chunk(500, 1)], duration_s)
    assert meter.costs.decode_s(500) == pytest.approx(0.05, rel=0.01)


def test_one_stalled_step_doesnt_make_prefill_look_slow():
    meter = CostMeter()
    meter.note_step([chunk(0, 2048)], 10)
    for start in range(0, 2000, 64):
        meter.note_step([chunk(start, 64)], 64e-4)
    assert meter.costs.prefill_s(0, 2000) == pytest.approx(0.2, rel=0.2)


def test_one_small_copy_doesnt_make_large_ones_look_slow():
    meter = CostMeter()
    meter.note_fetch(48, 0.02, from_store=False)
    assert meter.costs.fetch_s(50_000) == pytest.approx(0.02)
    meter.note_fetch(50_000, 0.52, from_store=False)
    assert meter.costs.fetch_s(100_000) == pytest.approx(1.02, rel=0.01)


@pytest.mark.parametrize(("returning", "warm_s"), [(0.3, 0), (0.75, 22), (1, 33)])
def test_a_prefix_is_warm_while_it_is_more_likely_to_be_extended_than_not(returning, warm_s):
    gaps, draw = TurnGaps(), random.Random(0)
    for number in range(1000):
        checkpoint = number.to_bytes(4)
        if draw.random() < returning:
            gaps.note_idle(IdlePrefix(checkpoint, 60, 64, 64, draw.uniform(0, 30)), now=100)
        gaps.note_turn([(checkpoint, 48)], now=100)
    assert gaps.warm_s == pytest.approx(warm_s, rel=0.15)


def test_conversations_that_never_come_back_are_forgotten():
    gaps = TurnGaps()
    for second in range(3600):
        gaps.note_idle(IdlePrefix(b"%d" % second, 90, 100, 100, 0), second)
    assert gaps.note_turn([(b"2900", 96)], 3600) == 0
    assert gaps.note_turn([(b"3100", 96)], 3600) == 100
