"""A worked example for each clause of the other routers' rules."""

import random

import pytest
from msgspec.structs import replace

from kvferry.protocol.block_hashes import HashChain
from kvferry.protocol.costs import Costs
from kvferry.protocol.messages import Closed, ConnectedTo, Hello, Load, PlaceAck, Submit
from kvferry.protocol.types import Capacity, InstanceInfo, Phase, Presence, Resident
from kvferry.scheduler.policies.registry import make_policy
from kvferry.scheduler.scheduler import Scheduler
from kvferry.scheduler.settings import SchedulerSettings

PEERS = "dynamo", "llm-d", "llm-d-affinity", "sglang"
BLOCKS, BLOCK_SIZE = 10_000, 10


def text(tokens, seed=0):
    return random.Random(seed).choices(range(1000), k=tokens)


PROMPT = text(160)
"""The scheduler knows each of its prefixes to the block."""


def checkpoints(prompt):
    return HashChain(b"root", prompt, BLOCK_SIZE).prefix_checkpoints()


class Router:
    """A real scheduler, whose instances report what a test tells them to."""

    def __init__(self, policy, instances="ab"):
        settings = SchedulerSettings()
        self.scheduler = Scheduler(settings, make_policy(policy, settings), 0)
        self.residents = {name: [] for name in instances}
        self.held = dict.fromkeys(instances, 0)
        self.requests = 0
        info = InstanceInfo(Capacity(BLOCKS, BLOCK_SIZE, 1, 256, 2048), "")
        for name in instances:
            self.scheduler.handle(name, Hello(0, "", name, info), 0)
            self.report(name)

    def report(self, name, seen=(), hashes=None):
        load = Load(self.held[name], 0, list(self.residents[name]), list(seen), hashes or {})
        self.scheduler.handle(name, load, 0)

    def submit(self, prompt, among=None):
        self.requests += 1
        self.scheduler.handle("g", ConnectedTo(frozenset(among or self.residents)), 0)
        submit = Submit(f"r{self.requests}", len(prompt), 0, 0, checkpoints(prompt))
        (send,) = self.scheduler.handle("g", submit, 0)
        return send.message

    def choices(self, prompt=PROMPT):
        """Where the prompt may go. Each try is called off, so all of them meet the same cluster."""
        found = set()
        for _ in range(30):
            place = self.submit(prompt)
            self.scheduler.handle("g", PlaceAck(place.attempt, False), 0)
            found.add(place.instance)
        return "".join(sorted(found))

    def send(self, name, prompt, output=0, uncomputed=None, phase=Phase.RUNNING):
        place = self.submit(prompt, among=name)
        uncomputed = uncomputed or (1 if output else len(prompt))
        sizes = len(prompt) + output, uncomputed
        self.residents[name].append(
            Resident(place.request, place.attempt, "g", phase, *sizes, 0, 0, False)
        )
        self.report(name, [place.attempt])

    def decode(self, name, count):
        for _ in range(count):
            self.send(name, [1], output=1)

    def wait(self, name, count):
        for _ in range(count):
            self.send(name, [1], phase=Phase.WAITING)

    def cache(self, name, tokens, presence=Presence.CACHED):
        self.report(name, hashes={h: presence for h, end in checkpoints(PROMPT) if end <= tokens})

    def use(self, name, share):
        self.held[name] = round(share * BLOCKS)
        self.report(name)

    def scrape(self):
        assert self.scheduler.tick(0) == []


@pytest.mark.parametrize("policy", PEERS)
class TestAll:
    def test_ties_are_random(self, policy):
        assert Router(policy, "abc").choices() == "abc"

    def test_a_request_goes_at_once_even_to_a_full_instance_and_stays(self, policy):
        router = Router(policy, "a")
        router.use("a", 1)
        router.scrape()
        assert router.submit(PROMPT).stays

    def test_a_prompt_in_flight_attracts_its_like_until_it_ends(self, policy):
        router = Router(policy)
        router.send("a", PROMPT, output=1)
        router.send("b", text(160, 1), output=1)
        assert router.choices() == "a"
        router.residents = {"a": [], "b": []}
        router.report("a")
        router.report("b")
        assert router.choices() == "ab"

    def test_a_dead_instance_is_forgotten(self, policy):
        router = Router(policy)
        router.send("a", PROMPT)
        router.scheduler.handle("a", Closed(), 0)
        router.scrape()
        assert router.choices() == "b"


class TestDynamo:
    @pytest.mark.parametrize(("decoding", "chosen"), [(99, "a"), (100, "ab"), (101, "b")])
    def test_a_token_on_the_device_offsets_a_prompt_token_in_flight(self, decoding, chosen):
        router = Router("dynamo")
        router.cache("a", 100)
        router.send("a", text(decoding, 1), output=500)  # Output isn't counted.
        assert router.choices() == chosen

    @pytest.mark.parametrize(("on_device", "chosen"), [(80, "a"), (90, "ab"), (100, "b")])
    def test_a_token_in_host_memory_is_worth_three_quarters(self, on_device, chosen):
        router = Router("dynamo")
        router.cache("a", 120, Presence.HOST)
        router.cache("b", on_device)
        assert router.choices() == chosen

    def test_a_prompt_counts_twice_until_its_first_token_however_far_its_prefill_is(self):
        router = Router("dynamo")
        router.send("a", text(100, 1), uncomputed=2)
        router.send("b", text(199, 2), output=1)
        assert router.choices() == "b"
        router.residents["a"] = [replace(router.residents["a"][0], tokens=101, uncomputed_tokens=1)]
        router.report("a")
        assert router.choices() == "a"

    def test_only_the_uncached_part_of_a_prompt_is_pending(self):
        router = Router("dynamo")
        router.cache("a", 100)
        router.send("a", PROMPT)
        router.send("b", text(160 + 60, 1), output=1)
        assert router.choices(text(50, 2)) == "ab"

    def test_a_prefix_that_requests_share_counts_once(self):
        router = Router("dynamo")
        for seed in 1, 2, 3:
            router.send("a", PROMPT[:100] + text(20, seed), output=1)
        router.send("b", text(100 + 3 * 20, 4), output=1)
        assert router.choices(text(50, 5)) == "ab"

    def test_a_burst_spreads_before_any_report(self):
        router = Router("dynamo", "abc")
        assert {router.submit(text(100, seed)).instance for seed in range(3)} == set("abc")

    def test_a_request_that_it_didnt_send_counts_too(self):
        router = Router("dynamo")
        router.residents["a"] = [Resident("moved", 99, "g", Phase.RUNNING, 50, 1, 0, 0, False)]
        router.report("a")
        assert router.choices() == "b"


class TestLlmD:
    @pytest.mark.parametrize(("in_use", "chosen"), [(0.74, "a"), (0.76, "b")])
    def test_half_of_the_prompt_is_worth_three_quarters_of_the_kv(self, in_use, chosen):
        router = Router("llm-d")
        router.cache("a", 80)
        router.use("a", in_use)
        router.scrape()
        assert router.choices() == chosen

    @pytest.mark.parametrize(("matched", "chosen"), [(110, "a"), (100, "b")])
    def test_the_longest_queue_costs_two_thirds_of_the_prompt(self, matched, chosen):
        router = Router("llm-d")
        router.cache("a", matched)
        router.wait("a", 1)
        router.scrape()
        assert router.choices() == chosen

    @pytest.mark.parametrize(("matched", "chosen"), [(60, "b"), (50, "a")])
    def test_a_queue_halfway_between_the_others_costs_half_of_that(self, matched, chosen):
        router = Router("llm-d", "abc")
        for name, waiting in ("a", 2), ("b", 3), ("c", 4):
            router.wait(name, waiting)
        router.cache("b", matched)
        router.scrape()
        assert router.choices() == chosen

    def test_load_is_as_old_as_the_last_scrape(self):
        router = Router("llm-d")
        router.scrape()
        router.use("a", 0.5)
        router.wait("a", 3)
        assert router.choices() == "ab"
        router.scrape()
        assert router.choices() == "b"

    @pytest.mark.parametrize(
        ("waiting", "in_use", "chosen"), [(4, 0, "a"), (5, 0, "b"), (0, 0.79, "a"), (0, 0.8, "b")]
    )
    def test_a_saturated_instance_is_skipped_unless_all_are(self, waiting, in_use, chosen):
        router = Router("llm-d")
        router.cache("a", 150)
        router.wait("a", waiting)
        router.use("a", in_use)
        router.scrape()
        assert router.choices() == chosen
        router.use("b", 0.9)
        router.scrape()
        assert router.choices() == "a"


class TestLlmDAffinity:
    def router(self, instances="ab"):
        router = Router("llm-d-affinity", instances)
        router.scheduler.handle("a", Load(0, 0, [], [], {}, costs=Costs(prefill=(1 / 128, 0))), 0)
        return router

    @pytest.mark.parametrize(("matched", "chosen"), [(120, "a"), (110, "b")])
    def test_a_match_of_four_fifths_sticks(self, matched, chosen):
        router = self.router()
        router.cache("a", matched)
        router.send("a", text(1000, 1))
        assert router.choices(PROMPT[:150]) == chosen

    @pytest.mark.parametrize(("pending", "chosen"), [(18 * 128, "a"), (18 * 128 + 1, "b")])
    def test_but_not_if_it_would_be_over_18_seconds_later(self, pending, chosen):
        router = self.router()
        router.cache("a", 150)
        router.send("a", text(500 + pending, 1))
        router.send("b", text(500, 2))
        assert router.choices() == chosen

    @pytest.mark.parametrize(("pending", "chosen"), [(49, "a"), (50, "ab"), (51, "b")])
    def test_the_fewest_pending_tokens_win_with_the_requests_own(self, pending, chosen):
        router = self.router()
        router.cache("a", 50)
        router.send("a", text(pending, 1))
        router.send("b", text(5000, 2), output=1)  # It is no longer pending.
        assert router.choices() == chosen

    def test_saturation_decides_only_among_the_instances_that_are_kept(self):
        router = self.router("abc")
        router.cache("a", 150)
        router.use("a", 0.9)
        router.scrape()
        assert router.choices() == "a"
        router.cache("b", 130)
        assert router.choices() == "b"


class TestSGLang:
    @pytest.mark.parametrize(("length", "chosen"), [(99, "a"), (100, "b")])
    def test_a_match_of_over_three_tenths_beats_the_least_load(self, length, chosen):
        router = Router("sglang")
        router.cache("a", 30)
        router.decode("a", 1)
        assert router.choices(PROMPT[:length]) == chosen

    def test_the_longest_match_wins_and_then_the_least_load(self):
        router = Router("sglang", "abc")
        for name, matched, load in ("a", 100, 0), ("b", 110, 3), ("c", 110, 2):
            router.cache(name, matched)
            router.decode(name, load)
        assert router.choices() == "c"

    @pytest.mark.parametrize(
        ("most", "least", "chosen"), [(64, 0, "a"), (65, 0, "b"), (195, 130, "a"), (196, 130, "b")]
    )
    def test_an_imbalance_overrides_the_match(self, most, least, chosen):
        router = Router("sglang")
        router.cache("a", 150)
        router.decode("a", most)
        router.decode("b", least)
        assert router.choices() == chosen
