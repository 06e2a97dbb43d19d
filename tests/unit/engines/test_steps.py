"""What the batcher relies on in an engine that takes the steps that it is given."""

import random

import pytest
from msgspec.structs import replace

from kvferry.engines.plan import engine_kind
from kvferry.engines.step_engine import Chunk, Swap
from kvferry.protocol.types import SamplingParams
from tests.models import save_tiny

GREEDY = SamplingParams(max_tokens=99, temperature=0)
SEEDED = SamplingParams(max_tokens=99, seed=2**63 + 5, temperature=1.5)
PROMPT = random.Random(0).choices(range(200), k=21)

either_sampling = pytest.mark.parametrize("sampling", [GREEDY, SEEDED], ids=["greedy", "seeded"])


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    save_tiny(folder := tmp_path_factory.mktemp("model"))
    return folder


@pytest.fixture(params=["torch", "sim"])
def name(request):
    return request.param


@pytest.fixture
def engine(name, model, load_engine):
    return load_engine(model, engine=name)


class Text:
    """A sequence that is stepped by hand."""

    def __init__(self, sampling=GREEDY, prompt=PROMPT, blocks=range(16), output=(), computed=0):
        self.tokens, self.prompt_tokens = [*prompt, *output], len(prompt)
        self.sampling, self.blocks, self.computed = sampling, list(blocks), computed

    def chunk(self, limit):
        start, self.computed = self.computed, min(len(self.tokens), self.computed + limit)
        return Chunk(
            self.tokens, start, self.computed, self.blocks, self.prompt_tokens, self.sampling
        )

    @property
    def output(self):
        return self.tokens[self.prompt_tokens :]


def run(engine, *texts, tokens=20, chunk_limit=99):
    while live := [text for text in texts if len(text.output) < tokens]:
        for text, new in zip(live, engine.step([t.chunk(chunk_limit) for t in live]), strict=True):
            text.tokens += new.tokens
    return texts[0].output


def test_only_a_chunk_that_ends_its_sequence_yields_a_token(engine):
    sampled = engine.step([Text().chunk(5), Text(blocks=range(16, 32)).chunk(99)])
    assert [len(output.tokens) for output in sampled] == [0, 1]


@either_sampling
def test_output_depends_on_neither_chunks_nor_blocks_nor_neighbours(engine, sampling):
    alone = run(engine, Text(sampling))
    neighbours = [Text(SEEDED, PROMPT[:n], range(n * 4, n * 4 + 8)) for n in (1, 7)]
    scattered = Text(sampling, blocks=range(63, 40, -2))
    assert run(engine, scattered, *neighbours, chunk_limit=5) == alone


@either_sampling
def test_a_sequence_continues_from_its_tokens_alone(engine, sampling):
    whole = run(engine, Text(sampling))
    assert run(engine, Text(sampling, blocks=range(20, 36), output=whole[:7])) == whole


@either_sampling
def test_a_sequence_continues_from_blocks_copied_to_another_engine(
    engine, name, model, load_engine, sampling
):
    whole = run(engine, Text(sampling))
    other = load_engine(model, engine=name)
    run(engine, first := Text(sampling), tokens=6)
    moved = Text(sampling, blocks=range(30, 46), output=first.output, computed=first.computed)
    for theirs, ours in zip(first.blocks[:7], moved.blocks, strict=False):
        data = engine.memory.read(theirs)
        assert len(data) == engine.capacity.block_bytes
        other.memory.write(ours, memoryview(bytearray(data)))
    assert run(other, moved) == whole


def test_a_sequence_continues_from_blocks_that_went_through_the_host(name, model, load_engine):
    engine = load_engine(model, engine=name, preemption_mode="swap")
    whole = run(engine, Text())
    run(engine, first := Text(), tokens=6)
    engine.swap([Swap(True, block, 99 - block) for block in range(7)])
    run(engine, Text(prompt=PROMPT[::-1]))
    engine.swap([Swap(False, 30 + block, 99 - block) for block in range(7)])
    back = Text(blocks=range(30, 46), output=first.output, computed=first.computed)
    assert run(engine, back) == whole


@either_sampling
@pytest.mark.parametrize("right", [0, 2, 4])
def test_a_draft_yields_what_plain_decoding_would_up_to_its_first_miss(engine, sampling, right):
    whole = run(engine, Text(sampling))
    draft = (*whole[:right], *((token + 1) % 200 for token in whole[right:4]))
    text, neighbour = Text(sampling, blocks=range(20, 36)), Text(prompt=[5])
    output, _ = engine.step([replace(text.chunk(99), draft=draft), neighbour.chunk(99)])
    assert output.tokens == whole[: right + 1]
    text.tokens, text.computed = text.tokens + output.tokens, text.computed + right
    assert run(engine, text) == whole


def test_a_wrong_block_changes_the_text(engine):
    whole = run(engine, Text())
    run(engine, Text(prompt=PROMPT[::-1], blocks=range(20, 36)))
    run(engine, text := Text(), tokens=1)
    engine.memory.write(1, engine.memory.read(21))
    assert run(engine, text) != whole


def test_what_lies_beyond_a_sequences_end_doesnt_matter(engine):
    whole = run(engine, Text())
    for block in range(16):
        engine.memory.write(block, memoryview(bytearray(b"\xff" * engine.capacity.block_bytes)))
    assert run(engine, Text(), chunk_limit=3) == whole


def test_a_step_leaves_full_blocks_alone(engine):
    run(engine, text := Text(), tokens=1)
    before = [bytes(engine.memory.read(block)) for block in range(5)]
    run(engine, text)
    assert [bytes(engine.memory.read(block)) for block in range(5)] == before


def test_every_bit_of_a_seed_matters_unless_decoding_is_greedy(engine):
    def outputs(temperature):
        samplings = [SamplingParams(99, seed, temperature) for seed in (1, 2, 1 + 2**40)]
        return {tuple(run(engine, Text(sampling))) for sampling in samplings}

    assert (len(outputs(1.5)), len(outputs(0))) == (3, 1)


def test_a_stop_token_is_barred_until_min_tokens_even_after_a_resume(engine):
    plain = run(engine, Text())

    def fifth(min_tokens):
        sampling = SamplingParams(
            99, temperature=0, min_tokens=min_tokens, stop_token_ids={plain[4]}
        )
        return run(engine, Text(sampling, output=plain[:4]), tokens=5)[4]

    assert fifth(min_tokens=4) == plain[4]
    assert fifth(min_tokens=5) != plain[4]


def test_the_fingerprint_follows_the_block_size_but_not_the_pool_size(name, model, plan_for):
    def fingerprint(**fields):
        plan = plan_for(model, engine=name, **fields)
        return engine_kind(plan.settings).fingerprint(plan)

    assert fingerprint() == fingerprint(kv_blocks=9) != fingerprint(block_size=8)
