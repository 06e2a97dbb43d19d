import pytest

from kvferry.gateway.state.hops import Hops, pair


def timed(*attempts):
    hops = Hops()
    for deltas in attempts:
        hops.attempts.append(bytearray().join(pair(t / 1000, s / 1000) for t, s in deltas))
    hops.writes += pair(0.001, 0.007)
    return hops


def test_each_attempt_has_its_own_way_out_and_prefill():
    figures = timed([(4, 50), (6, 10)], [(20, 70), (30, 12), (25, 11)]).figures()
    assert {hop: (one["count"], one["min"], one["max"]) for hop, one in figures.items()} == {
        "dispatch": (2, 2, 10),
        "prefill": (2, 50, 70),
        "engine_step": (3, 10, 12),
        "output_queue": (5, 2, 20),
        "detokenize": (1, 1, 1),
        "stream": (1, 7, 7),
    }


@pytest.mark.parametrize(("steps", "keeps_samples"), [(128, True), (129, False)])
def test_sealing_keeps_the_figures_and_drops_many_samples(steps, keeps_samples):
    hops = timed([(2 + step, 10) for step in range(steps)])
    before = hops.figures()
    hops.seal()
    assert (hops.figures(), bool(hops.attempts)) == (before, keeps_samples)
