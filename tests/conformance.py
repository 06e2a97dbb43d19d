"""What every engine must do behind a live server, according to the abilities that it declares.

A subclass gives a `server` with two instances, whose steps are slow enough to interrupt.
"""

import signal
import uuid

import pytest

from tests.harness.server import wait_for
from tests.models import SEEDED, assert_equal_but_for_a_near_tie

STORY = "The ferry left at dawn and came back at dusk. " * 15 + "One day,"
FIELDS = {
    "min_p": 0.1,
    "min_tokens": 2,
    "ignore_eos": True,
    "presence_penalty": 1,
    "frequency_penalty": 1,
    "logit_bias": {"7": 1},
    "logprobs": 0,
    "cache_salt": "a",
    "response_format": {"type": "json_object"},
}


class Conformance:
    length = 40

    def assert_same(self, actual, expected, body):
        assert actual == expected

    def kill(self, server, instance):
        server.signal(instance, signal.SIGKILL)

    @pytest.fixture
    def abilities(self, server):
        server.wait_until_idle()
        (abilities,) = {frozenset(i["abilities"]) for i in server.instances().values()}
        return abilities

    @pytest.fixture
    def body(self, abilities, tokenizer):
        prompt = tokenizer.encode(STORY, special_tokens=False)
        salt = uuid.uuid4().hex if "cache_salt" in abilities else None
        return {"prompt": prompt, "max_tokens": self.length, "cache_salt": salt}

    def test_a_stream_has_the_tokens_and_text_of_a_whole_answer(self, server, body, tokenizer):
        stream = server.stream(**body).finished()
        whole = server.complete(**body)
        (choice,) = whole["choices"]
        self.assert_same(stream.tokens, choice["token_ids"], body)
        assert stream.text == tokenizer.decode(stream.tokens)
        assert (stream.finish, choice["finish_reason"]) == ("length", "length")
        assert whole["usage"]["completion_tokens"] == len(stream.tokens) == self.length

    def test_a_stop_token_ends_the_answer_and_min_tokens_bars_it(self, server, body, abilities):
        plain = server.tokens(**body | {"max_tokens": 4})
        body |= {"max_tokens": 8, "stop_token_ids": [plain[3]]}
        (stopped,) = server.complete(**body)["choices"]
        assert stopped["finish_reason"] == "stop"
        assert stopped["token_ids"] == plain[: plain.index(plain[3]) + 1]
        if "min_tokens" in abilities:
            barred = server.tokens(**body, min_tokens=8)
            assert len(barred) == 8
            assert plain[3] not in barred

    @pytest.mark.parametrize("name", FIELDS)
    def test_a_field_is_taken_or_refused_by_name(self, server, body, abilities, name):
        body |= {"prompt": body["prompt"][:5], "max_tokens": 2, name: FIELDS[name]}
        response = server.http.post("/v1/completions", json=body)
        is_able = ("grammar" if name == "response_format" else name) in abilities
        assert response.status_code == (200 if is_able else 400), response.text
        assert is_able or name in response.json()["error"]["message"]

    def test_a_prompt_that_can_never_fit_is_refused(self, server, body):
        longest = server.openai.models.list().data[0].max_model_len
        response = server.http.post("/v1/completions", json={"prompt": [5] * longest})
        assert response.json()["error"]["code"] == "context_length_exceeded"

    def test_a_client_that_leaves_frees_its_blocks(self, server, body):
        stream = server.stream(**body | {"max_tokens": 500}).until(2)
        assert server.instances()[stream.summary["instance"]]["blocks_held"] > 0
        stream.leave()
        server.wait_until_idle()
        assert stream.summary["state"] == "cancelled"

    def test_neighbours_change_nothing(self, server, body):
        bodies = [body | {"prompt": body["prompt"][:n], "max_tokens": 6} for n in (3, 30, 90, 150)]
        together = [server.in_background(server.tokens, **one) for one in bodies]
        for one, tokens in zip(bodies, [future.result() for future in together], strict=True):
            self.assert_same(tokens, server.tokens(**one), one)

    @pytest.mark.parametrize("sampling", [{}, SEEDED], ids=["greedy", "seeded"])
    def test_a_migration_changes_nothing(self, server, body, abilities, sampling):
        body |= sampling
        stream = server.stream(**body).until(2)
        assert server.post(f"requests/{stream.id}/migrate").status_code == 200
        first, moved = stream.finished().summary["attempts"]
        assert first["instance"] != moved["instance"]
        if "kv" in abilities:
            assert moved["fetched_bytes"] > 0
            assert moved["computed_tokens"] <= 64
        else:
            assert (moved["fetched_bytes"], moved["reused_tokens"]) == (0, 0)
        undisturbed = server.tokens(**body)
        cut = None if not sampling or "same_draws" in abilities else moved["first_index"]
        self.assert_same(stream.tokens[:cut], undisturbed[:cut], body)
        assert stream.finish
        server.wait_until_idle()

    def test_a_kill_gives_the_client_one_whole_answer(self, server, body):
        stream = server.stream(**body).until(2)
        self.kill(server, victim := stream.summary["instance"])
        assert stream.finished().summary["attempts"][-1]["reason"] == "crash"
        self.assert_same(stream.tokens, server.tokens(**body), body)
        events = wait_for(
            lambda: [e for e in server.get("events")["events"] if e["kind"] == "death"]
        )
        assert events[-1]["instance"] == victim
        server.wait_until_idle()

    def test_a_drain_moves_a_running_request(self, server, body):
        stream = server.stream(**body).until(2)
        path = f"instances/{stream.summary['instance']}/drain"
        assert server.post(path, restart=True).status_code == 200
        assert stream.finished().summary["attempts"][-1]["reason"] == "drain"
        self.assert_same(stream.tokens, server.tokens(**body), body)


class RealConformance(Conformance):
    """For SmolLM2 in float32."""

    @pytest.fixture(autouse=True)
    def _stock(self, stock):
        self.stock = stock

    def assert_same(self, actual, expected, body):
        sampling = {name: body[name] for name in SEEDED if name in body}
        assert_equal_but_for_a_near_tie(actual, expected, body["prompt"], self.stock, **sampling)

    def test_a_bias_and_a_penalty_reach_the_model(self, server, abilities):
        body = {"prompt": "one two three one two three one two", "max_tokens": 12}
        assert server.tokens(**body, logit_bias={"582": 100}) == [582] * 12
        assert server.tokens(**body, frequency_penalty=2) != server.tokens(**body)
