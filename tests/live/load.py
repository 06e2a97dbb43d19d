"""Streams to disturb, and the check that they weren't."""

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
