"""What a gateway remembers of earlier prompts never changes a token or a block hash."""

import tempfile
from array import array
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from unittest.mock import Mock

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, models, normalizers, pre_tokenizers, processors, trainers
from tokenizers import Tokenizer as Backend
from transformers import TokenizersBackend

from kvferry.engines.plan import Plan
from kvferry.engines.settings import EngineSettings
from kvferry.gateway.chat.schema_check import SchemaCheck
from kvferry.gateway.generation_request import TextRequest
from kvferry.gateway.input_processor import InputProcessor
from kvferry.gateway.state import checkpoint_cache
from kvferry.gateway.state.checkpoint_cache import CheckpointCache
from kvferry.models.model import find_model
from kvferry.models.settings import ModelSettings
from kvferry.models.token_cache import TokenCache
from kvferry.models.tokenizer import Tokenizer
from kvferry.protocol.block_hashes import HashChain, root_hash
from tests.families import CODE, FAMILIES
from tests.models import SMOL
from tests.unit.chats import chats_of

repeatable = settings(derandomize=True, deadline=None, database=None, max_examples=150)


def special(text, **options):
    return AddedToken(text, **{"special": True, "normalized": False} | options)


ADDED = [
    *map(special, ["<s>", "</s>", "<|turn|>", "<in>", "<in>side", "[x]", "a[", "|aba|", "<end>\n"]),
    special("<left>", lstrip=True),
    special("<right>", rstrip=True),
    special("<both>", lstrip=True, rstrip=True),
    special("<word>", single_word=True),
    special("<norm>", normalized=True),
    AddedToken("<think>", normalized=False),
    AddedToken("\t\t", normalized=False),
    AddedToken("b<|turn", normalized=True),
]
WORDS = ["a", "b", "aba|", "side", "x]", " ferry", "The", "0", "<", "|>", "\u0301", "渡", "▁", "É"]
WORDS += [" ", " ", "  ", "\n", "\n\n", "\t", "<|im_start|>", "<|im_end|>"]
WORDS += [token.content for token in ADDED]

SPACES = normalizers.Replace(" ", "▁")
KINDS = {
    "byte-level": (models.BPE, None, pre_tokenizers.ByteLevel(add_prefix_space=False)),
    "byte-level with a prefix space": (models.BPE, normalizers.NFC(), pre_tokenizers.ByteLevel()),
    "a space before the first stretch": (
        models.BPE,
        None,
        pre_tokenizers.Metaspace(prepend_scheme="first", split=False),
    ),
    "a space before each stretch": (models.Unigram, normalizers.NFKC(), pre_tokenizers.Metaspace()),
    "llama 2": (models.BPE, normalizers.Sequence([normalizers.Prepend("▁"), SPACES]), None),
    "stripping": (
        models.BPE,
        normalizers.Sequence([normalizers.Strip(), normalizers.Lowercase()]),
        pre_tokenizers.Whitespace(),
    ),
}


@cache
def tokenizer_of(kind):
    if kind == SMOL:
        return Tokenizer(find_model(SMOL), ModelSettings(SMOL))
    model, normalizer, pre_tokenizer = KINDS[kind]
    backend = Backend(model())
    backend.normalizer, backend.pre_tokenizer = normalizer, pre_tokenizer
    options = {"vocab_size": 200, "special_tokens": ["<unk>"], "show_progress": False}
    is_unigram = model is models.Unigram
    trainer = (
        trainers.UnigramTrainer(unk_token="<unk>", **options)
        if is_unigram
        else trainers.BpeTrainer(**options)
    )
    backend.train_from_iterator([CODE, " ".join(WORDS), "".join(WORDS)], trainer)
    backend.add_tokens(ADDED)
    ends = [(text, backend.token_to_id(text)) for text in ("<s>", "</s>")]
    backend.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=ends)
    with tempfile.TemporaryDirectory() as folder:
        TokenizersBackend(tokenizer_object=backend).save_pretrained(folder)
        return Tokenizer(find_model(folder), ModelSettings(folder))


def encode(remembered, pieces, salt=None, special_tokens=False):
    """Its tokens, and the texts that had to be tokenized for them."""
    unseen = []
    tokens = remembered.encode(
        pieces,
        salt,
        special_tokens=special_tokens,
        before_tokenizing=lambda text, _: unseen.append(text),
    )
    return list(tokens), unseen


def chat(turns, topic="ferry"):
    return "".join(f"<|im_start|>user\n{n}{f' {topic}' * 300}<|im_end|>\n" for n in range(turns))


texts = st.lists(st.sampled_from(WORDS), min_size=1, max_size=12).map("".join)
edits = st.tuples(st.sampled_from(["add", "add", "break", "cut", "shift"]), texts, st.booleans())


@pytest.mark.parametrize("kind", [*KINDS, SMOL])
@repeatable
@given(st.lists(edits, min_size=2, max_size=8), st.integers(1, 9), st.sampled_from([2000, 1 << 20]))
def test_remembered_tokens_equal_tokenizing_from_scratch(kind, edits, least_characters, max_bytes):
    tokenizer = tokenizer_of(kind)
    remembered, pieces = TokenCache(tokenizer, max_bytes, least_characters), [""]
    for edit, text, special_tokens in edits:
        *earlier, last = pieces
        pieces = {
            "add": [*earlier, last + text],
            "break": [*pieces, text],
            "cut": [*earlier, last[: len(last) // 2] + text],
            "shift": [text, *pieces],
        }[edit]
        scratch = tokenizer.encode_pieces(pieces, special_tokens=special_tokens)
        assert encode(remembered, pieces, special_tokens=special_tokens)[0] == scratch


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_restarts_at_the_tokens_that_nothing_can_overlap(kind):
    def restarts(text):
        return len(list(tokenizer_of(kind).segmenter.split([f"a {text} b"], 1))) > 1

    found = {token.content for token in ADDED if restarts(token.content)}
    assert found == {"<s>", "</s>", "<|turn|>", "<in>side", "a[", "<left>", "<right>", "<both>"}


@pytest.mark.parametrize("name", ["qwen3", "gpt-oss", "gemma4", "glm4.5", "deepseek-v3.1"])
def test_each_turn_of_a_real_template_has_the_stock_tokens(name):
    chats, messages = chats_of(name), []
    for turn in range(4):
        messages.append({"role": "user", "content": f"{turn} {CODE * 20}."})
        stock = chats.stock.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=False, **FAMILIES[name].variables
        )
        assert chats.request(messages=messages).prompt == chats.encode(stock)
        messages.append({"role": "assistant", "content": "Done."})


def test_a_turn_tokenizes_only_what_is_new(tokenizer):
    remembered = TokenCache(tokenizer, 1 << 20)
    encode(remembered, [chat(50)])
    assert len("".join(encode(remembered, [chat(51)])[1])) < 1.1 * len(chat(1))


def test_no_salt_saves_work_for_another(tokenizer):
    remembered = TokenCache(tokenizer, 1 << 20)
    first = encode(remembered, [chat(5)], "a")
    for salt in (None, "", "b", "null"):
        assert encode(remembered, [chat(5)], salt) == first
    assert encode(remembered, [chat(5)], "a") == (first[0], [])


def test_no_api_key_saves_work_for_another(tokenizer, monkeypatch):
    plan = Plan(find_model(SMOL), EngineSettings(), [], tokenizer.vocabulary.size, 8192)
    inputs = InputProcessor(plan, tokenizer, ModelSettings(SMOL), 1 << 20)
    monkeypatch.setattr(tokenizer, "encode_segment", spy := Mock(wraps=tokenizer.encode_segment))

    def segments_tokenized(api_key, **fields):
        spy.reset_mock()
        body = msgspec.convert({"prompt": chat(5)} | fields, TextRequest)
        inputs.requests("id", body, 8192, SchemaCheck(), api_key)
        return spy.call_count

    assert [segments_tokenized(key) for key in ("a", "b", "a")] == [6, 6, 0]
    assert segments_tokenized("a", cache_salt="s") == 6


def test_a_typed_marker_never_gets_the_tokens_of_the_templates_own(tokenizer):
    remembered, text = TokenCache(tokenizer, 1 << 20), chat(5)
    at, end = text.index("im_end", len(text) // 2), tokenizer.vocabulary.eos_token_id
    prompts = [text], [text[:at], text[at:]], [text]
    assert [encode(remembered, pieces)[0].count(end) for pieces in prompts] == [5, 4, 5]


def test_the_least_recently_used_prompt_is_forgotten(tokenizer):
    remembered = TokenCache(tokenizer, 20_000)
    for topic in ("ferry", "sound", "ferry", "water"):
        encode(remembered, [chat(5, topic)])
    assert not encode(remembered, [chat(5, "ferry")])[1]
    assert len(encode(remembered, [chat(5, "sound")])[1]) == 5


def test_threads_that_evict_each_others_entries_get_their_own_tokens(tokenizer):
    remembered = TokenCache(tokenizer, 10_000)
    prompts = [chat(3 + n % 4, f"pier{n % 3}") for n in range(60)]
    with ThreadPoolExecutor(8) as threads:
        found = list(threads.map(lambda text: encode(remembered, [text])[0], prompts))
    assert found == [tokenizer.encode(text, special_tokens=False) for text in prompts]


@repeatable
@given(
    st.lists(st.tuples(st.integers(0, 400), st.integers(0, 200), st.integers(0, 2)), max_size=8),
    st.lists(st.tuples(st.sampled_from([b"a", b"b"]), st.integers(1, 2)), min_size=1, max_size=3),
)
def test_remembered_checkpoints_equal_hashing_from_scratch(edits, chains):
    remembered, tokens = CheckpointCache(), []
    for kept, added, token in edits:
        tokens = tokens[:kept] + [token] * added
        for root, block_size in chains:
            scratch = HashChain(root, tokens, block_size).prefix_checkpoints()
            assert remembered.prefix_checkpoints(root, array("I", tokens), block_size) == scratch


def test_a_turn_hashes_few_blocks_again_unless_its_salt_is_new(monkeypatch):
    remembered, hashed, real = CheckpointCache(), [], checkpoint_cache.hash_block
    monkeypatch.setattr(checkpoint_cache, "hash_block", lambda *a: hashed.append(1) or real(*a))

    def blocks_hashed(salt, tokens):
        hashed.clear()
        remembered.prefix_checkpoints(root_hash("m", salt), array("I", range(tokens)), 16)
        return len(hashed)

    unseen = blocks_hashed("a", 99_000)
    assert blocks_hashed("a", 100_000) < unseen / 100
    assert blocks_hashed("b", 99_000) == unseen
