"""Streams to inject faults into, and the check that no fault changed their output."""

ENDLESS = {"prompt": "a", "max_tokens": 16000, "ignore_eos": True}


def start_load(server, count=8, max_tokens=200):
    body = {"max_tokens": max_tokens, "temperature": 1, "ignore_eos": True}
    streams = [server.stream(prompt=[n] * (n * 40 + 1), seed=n, **body) for n in range(count)]
    return [stream.until(3) for stream in streams]


def assert_undisturbed(server, streams):
    for stream in streams:
        assert stream.finished().finish == "length"
    for stream, calm in [(s, server.stream(**s.body, cache_salt="calm")) for s in streams]:
        assert (stream.tokens, stream.text) == (calm.finished().tokens, calm.text)


def lose_a_rank(server, streams, number):
    """Signal the neighbour of the first stream's instance. Returns the streams that it strands."""
    ranks = server.instances()
    survivor = ranks[streams[0].summary["instance"]]
    (lost,) = (id for id, r in ranks.items() if r["unit"] == survivor["unit"] and r is not survivor)
    stranded = [stream for stream in streams if stream.summary["instance"] == survivor["id"]]
    server.signal(lost, number)
    return stranded
