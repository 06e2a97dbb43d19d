"""What `kvferry check` makes of what it saw."""

import pytest

from kvferry.cli.check import verdicts
from kvferry.cli.check.verdicts import CheckedMove, Continuation, Prediction, Tolerance

FLOAT32, HALF = (Tolerance.of("logprobs", is_float32=exact) for exact in (True, False))
ATTEMPT = {"computed_tokens": 1, "reused_tokens": 0, "fetched_bytes": 10**9, "backend": "tcp"}


def off_by(nats):
    return [
        (Prediction(1, {"a": -1.0, "b": -3.0}), Prediction(1, {"a": -1 - nats, "b": -3 + nats}))
    ]


def test_the_limit_follows_the_arithmetic_and_the_noise_but_only_so_far():
    assert [one.judge(off_by(0.1)).result for one in (FLOAT32, HALF)] == ["FAILED", "ok"]
    assert HALF.judge(off_by(0), off_by(0.3)).result == "FAILED"
    assert HALF.given_noise(off_by(0.2)).judge(off_by(0.3)).result == "ok"
    assert FLOAT32.given_noise(off_by(1)).judge(off_by(0.3)).result == "FAILED"


@pytest.mark.parametrize("top", [{"a": None}, {"c": -1.0, "d": -3.0}])
def test_numbers_that_are_not_finite_or_are_for_other_tokens_fail(top):
    assert HALF.judge([(off_by(0)[0][0], Prediction(1, top))]).result == "FAILED"


@pytest.mark.parametrize(
    ("digests", "computed", "result", "said"),
    [
        ([(b"a", b"a"), (b"b", None)], 32, "ok", "at 2.00 GB/s over tcp"),
        ([(b"a", b"a"), (b"b", b"c")], 1, "FAILED", "1 of 2 blocks differ"),
        ([(b"a", b"a")], 33, "FAILED", "recomputed 33 tokens"),
        ([(None, None)], 1, "FAILED", "no copied block"),
    ],
)
def test_blocks_pass_only_if_they_were_copied_and_are_equal(digests, computed, result, said):
    move = CheckedMove(ATTEMPT | {"computed_tokens": computed}, [], digests, 0.5)
    verdict = verdicts.judge_blocks([move], 16)
    assert verdict.result == result
    assert said in verdict.details


def test_a_prefix_that_is_not_reused_fails_only_where_kv_moves():
    reuse = Continuation(ATTEMPT, off_by(0))
    results = [verdicts.judge_prefix(reuse, 512, HALF, must=must).result for must in (True, False)]
    assert results == ["FAILED", "skipped"]
