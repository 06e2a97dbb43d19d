"""The batcher on a real model: swapping, recomputing and lookahead never change an answer."""

from collections import Counter, defaultdict

import pytest

from kvferry.engines.plan import Plan, engine_kind
from kvferry.engines.settings import EngineSettings
from kvferry.engines.step_engine import Chunk
from kvferry.engines.torch.grammars import grammar_compiler
from kvferry.gateway.parsers.grammar.output import json_grammar
from kvferry.instance.actions import BackgroundSwaps, Compile, Step, Swaps
from kvferry.instance.step_core import StepCore
from kvferry.models.model import find_model
from kvferry.protocol.actions import Send
from kvferry.protocol.messages import Failed, Output, Preempted, Run
from kvferry.protocol.types import Context, SamplingParams
from tests.features import LOOP, SCHEMA
from tests.models import SMOL

GRAMMAR = json_grammar(SCHEMA)
ASKS = [
    (LOOP, SamplingParams(30, temperature=0, logprobs=1)),
    (
        "The ferry left at dawn. The ferry left",
        SamplingParams(30, seed=1, temperature=0.7, top_k=20),
    ),
    (LOOP, SamplingParams(30, temperature=0, frequency_penalty=0.6)),
    (
        '"Dover Harbour", "Zürich", "Dover Harbour"',
        SamplingParams(30, temperature=0, grammar=GRAMMAR),
    ),
]


@pytest.fixture(autouse=True)
def _own_weight_cache():
    """Converting this model again would take long."""


class Outcome:
    def __init__(self, tokenizer, asks=ASKS, **fields):
        settings = EngineSettings(**{"block_size": 4, "kv_blocks": 64, "device": "cpu"} | fields)
        kind = engine_kind(settings)
        plan = kind.plan(find_model(SMOL), settings, 1, tokenizer.vocabulary)
        engine = kind.load(plan, plan.assignments[0])
        self.tokens, self.logprobs, self.counts = defaultdict(list), [], Counter()
        self.failures = []
        core, actions = StepCore(engine.capacity), []
        for number, (text, sampling) in enumerate(asks):
            prompt = tokenizer.encode(text, special_tokens=False)
            context = Context(str(number), number, bytes([number]), prompt, 0, None)
            actions += core.handle("g", Run(context, len(prompt), sampling, 0, True), number)
        while actions:
            match actions.pop(0):
                case Swaps(swaps):
                    engine.swap(swaps)
                case BackgroundSwaps(swaps):
                    engine.swap(swaps)
                    actions += core.swapped(9)
                case Compile(attempt, grammar, output):
                    actions += core.compiled(attempt, engine.compile_grammar(grammar, output), 9)
                case Step(batch):
                    self.counts.update(steps=1, computed=sum(c.end - c.start for c in batch))
                    actions += core.stepped(engine.step(batch), 9)
                case Send(message=message):
                    self._take(message)
        assert core.pool.held == core.pool.host.held == 0

    def _take(self, message):
        match message:
            case Preempted(swapped=swapped):
                self.counts.update(preemptions=1, swaps=int(swapped))
            case Failed():
                self.failures.append(message)
            case Output(deltas):
                for delta in deltas:
                    self.tokens[delta.request] += delta.tokens
                    self.logprobs += [one.chosen for one in delta.logprobs or ()]


@pytest.fixture(scope="module")
def ample(tokenizer):
    outcome = Outcome(tokenizer)
    assert [len(tokens) for tokens in outcome.tokens.values()] == [30] * len(ASKS)
    assert not outcome.counts["preemptions"]
    return outcome


def test_under_swap_nothing_is_recomputed_and_nothing_changes(tokenizer, ample):
    swap = Outcome(tokenizer, kv_blocks=16, preemption_mode="swap")
    recompute = Outcome(tokenizer, kv_blocks=16)
    assert swap.tokens == recompute.tokens == ample.tokens
    assert swap.counts["swaps"] == swap.counts["preemptions"] >= 4
    assert swap.counts["computed"] == ample.counts["computed"] < recompute.counts["computed"]


def test_when_host_memory_is_full_the_rest_is_recomputed(tokenizer, ample):
    both = Outcome(
        tokenizer, kv_blocks=16, preemption_mode="swap", swap_blocks=6, lookahead_tokens=2
    )
    assert both.tokens == ample.tokens
    assert 0 < both.counts["swaps"] < both.counts["preemptions"]


def test_lookahead_gives_the_same_answers_in_fewer_steps(tokenizer, ample):
    ahead = Outcome(tokenizer, lookahead_tokens=4)
    assert ahead.tokens == ample.tokens
    assert ahead.logprobs == pytest.approx(ample.logprobs, abs=1e-3)
    assert Outcome(tokenizer, ASKS[:1], lookahead_tokens=4).counts["steps"] < 30 / 2


def test_a_grammar_that_cant_go_on_fails_only_its_own_request(tokenizer, ample):
    asks = [
        (LOOP, SamplingParams(3, temperature=0)),
        (LOOP, SamplingParams(3, grammar="start: nothing")),
    ]
    outcome = Outcome(tokenizer, asks)
    assert outcome.tokens == {"0": ample.tokens["0"][:3]}
    assert "grammar" in outcome.failures[0].failure.message


def test_any_stop_token_may_end_a_finished_grammar_and_none_before(tokenizer):
    fields = {"stop_token_ids": frozenset({0, 2}), "logit_bias": ((0, 100),), "min_tokens": 9}
    outcome = Outcome(tokenizer, [(LOOP, SamplingParams(20, grammar='start: "yes"', **fields))])
    *text, end = outcome.tokens["0"]
    assert (tokenizer.decode(text), end) == ("yes", 0)


def test_a_grammar_state_made_halfway_allows_what_one_that_came_all_the_way_does(tokenizer):
    size = tokenizer.vocabulary.size
    compile_grammar = grammar_compiler(
        Plan(None, EngineSettings(), [], size, 99, vocabulary=tokenizer.vocabulary)
    )
    sampling = SamplingParams(99, grammar='start: /([a-z]+ [0-9] ){12}/ "."')
    output = tokenizer.encode("ferry 7 " * 12 + ".", special_tokens=False)

    def allowed(grammar_state, count):
        chunk = Chunk([5, *output[:count]], count, count + 1, [], 1, sampling, grammar_state)
        return grammar_state.allowed(chunk, size)[0].nonzero()[0].tolist()

    first = compile_grammar(sampling.grammar, [])
    for count, token in enumerate([*output, tokenizer.vocabulary.eos_token_id]):
        tokens = allowed(compile_grammar(sampling.grammar, output[:count]), count)
        assert token in tokens
        assert tokens == allowed(first, count)
    assert len(tokens) == 1
