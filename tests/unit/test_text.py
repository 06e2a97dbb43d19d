import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models
from transformers import PreTrainedTokenizerFast

from kvferry.engines.plan import Plan
from kvferry.engines.settings import EngineSettings
from kvferry.gateway.detokenizer import Detokenizer, StopStrings
from kvferry.gateway.input_processor import InputProcessor
from kvferry.models.mid_text import cut_between_words
from kvferry.models.model import Model, find_model
from kvferry.models.settings import ModelSettings
from kvferry.models.tokenizer import ChatTemplateError, Tokenizer
from kvferry.protocol.errors import UsageError
from tests.models import SMOL

repeatable = settings(derandomize=True, deadline=None, database=None)


def pieces(tokenizer, tokens, follows=()):
    stream = Detokenizer(tokenizer, follows)
    return [*map(stream.add, tokens), stream.rest()]


@repeatable
@given(st.text(st.characters(codec="utf-8", min_codepoint=32, exclude_characters="\ufffd")))
def test_no_piece_holds_half_a_character(tokenizer, text):
    tokens = tokenizer.encode(f"⛴️ {text} 渡し船", special_tokens=False)
    assert "".join(pieces(tokenizer, tokens)) == tokenizer.decode(tokens)


@repeatable
@given(st.lists(st.integers(0, 300), max_size=30))
def test_any_tokens_stream_as_they_decode_whole(tokenizer, tokens):
    assert "".join(pieces(tokenizer, tokens)) == tokenizer.decode(tokens)


@pytest.fixture
def sentencepiece_style(tmp_path):
    backend = Backend(models.WordLevel({"<unk>": 0, "▁": 1, "▁a": 2, "▁ferry": 3}, "<unk>"))
    backend.decoder = decoders.Metaspace()
    PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(tmp_path)
    return Tokenizer(find_model(str(tmp_path)), ModelSettings(str(tmp_path)))


def test_a_word_keeps_its_leading_space_only_after_other_text(sentencepiece_style):
    assert "".join(pieces(sentencepiece_style, [2, 3])) == "a ferry"
    assert "".join(pieces(sentencepiece_style, [3], follows=[2])) == " ferry"


@pytest.mark.parametrize("characters", range(1, 6))
def test_a_space_survives_a_prompt_that_ends_in_byte_tokens(tmp_path, characters):
    vocabulary = {"<unk>": 0, "▁b": 1, "<0xE9>": 2, "<0xBE>": 3, "<0x98>": 4}
    backend = Backend(models.WordLevel(vocabulary, "<unk>"))
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(tmp_path)
    tokenizer = Tokenizer(find_model(str(tmp_path)), ModelSettings(str(tmp_path)))
    assert "".join(pieces(tokenizer, [1], follows=[2, 3, 4] * characters)) == " b"


def test_a_damaged_tokenizer_is_refused_by_name(tmp_path):
    (tmp_path / "tokenizer.json").write_text('{"model": 7}')
    with pytest.raises(UsageError, match="Can't load a tokenizer"):
        Tokenizer(find_model(str(tmp_path)), ModelSettings(str(tmp_path)))


@pytest.mark.parametrize("config", [{"max_new_tokens": 64.5}, {"eos_token_id": "2"}, {"top_p": 9}])
def test_a_generation_config_that_would_break_requests_is_refused_at_start(tokenizer, config):
    plan = Plan(Model("m", "m", False, {}, config), EngineSettings(), [], 100, 100)
    with pytest.raises(UsageError, match=next(iter(config))):
        InputProcessor(plan, tokenizer, ModelSettings("m"))


def test_a_model_without_a_chat_template_says_so(sentencepiece_style):
    with pytest.raises(ChatTemplateError, match="--chat-template"):
        sentencepiece_style.render_chat([{"role": "user", "content": "a"}])


def test_a_chat_template_comes_from_a_file_and_is_checked_at_start(tmp_path):
    def load(text):
        (path := tmp_path / "chat.jinja").write_text(text, encoding="utf-8-sig")
        return Tokenizer(find_model(SMOL), ModelSettings(SMOL, chat_template=str(path)))

    assert load("Q: {{ messages[0].content }}").render_chat([{"content": "a"}]) == "Q: a"
    with pytest.raises(UsageError, match="line 2"):
        load("fine\n{% nonsense %}")


@repeatable
@given(st.text("ab", max_size=12), st.text("ab", min_size=1, max_size=4), st.integers(1, 4))
def test_a_stop_string_cuts_at_the_same_place_however_the_text_arrives(text, stop, size):
    stops, sent = StopStrings([stop, "never"]), ""
    for start in range(0, len(text), size):
        if not stops.found:
            sent += stops.add(text[start : start + size])
    assert (sent + stops.held, stops.found) == (text.partition(stop)[0], stop in text)


def test_a_stop_string_that_ended_too_early_doesnt_count_later():
    stops = StopStrings(["ab"])
    assert stops.add("ab", armed=False) + stops.add("xa") + stops.add("by") == "abx"
    assert stops.found


@pytest.fixture(scope="module", params=["bytes", "metaspace", "wordpiece"])
def other_tokenizer(request, tmp_path_factory):
    pieces = "<unk>", "a", "▁", "▁b", "##c", ".", '"', "<0xE9>", "<0xBE>", "<0x98>"
    backend = Backend(models.WordLevel({piece: id for id, piece in enumerate(pieces)}, "<unk>"))
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    backend.decoder = {
        "bytes": decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)]),
        "metaspace": decoders.Metaspace(),
        "wordpiece": decoders.WordPiece(),
    }[request.param]
    folder = str(tmp_path_factory.mktemp("tokenizer"))
    PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(folder)
    tokenizer = Tokenizer(find_model(folder), ModelSettings(folder))
    assert bool(tokenizer.spellings[3]) == (request.param != "wordpiece")
    return tokenizer


@repeatable
@given(st.lists(st.sampled_from([[1], [2], [3], [4], [5], [6], [7, 8, 9]]), max_size=12))
def test_spelling_tokens_from_a_table_changes_no_text(other_tokenizer, groups):
    tokens = [token for group in groups for token in group]
    assert "".join(pieces(other_tokenizer, tokens)) == other_tokenizer.decode(tokens)


@pytest.mark.parametrize("kind", ["broken bytes", "real replacement characters", "straddling"])
def test_text_that_keeps_ending_in_half_a_character_streams_in_linear_time(
    tokenizer, kind, monkeypatch
):
    by_bytes = {tokenizer.token_bytes(token): token for token in range(tokenizer.vocabulary.size)}
    unit = {
        "broken bytes": [by_bytes[b"\xe6"]],
        "real replacement characters": tokenizer.encode("\ufffd", special_tokens=False),
        "straddling": [by_bytes[b"\xe6"], by_bytes[b"\xb8"], by_bytes[b"\xa1"], by_bytes[b"\xe6"]],
    }[kind]
    tokens, decode, lengths = [*unit * 500, by_bytes[b"a"]], tokenizer.decode, []
    monkeypatch.setattr(tokenizer, "decode", lambda some: lengths.append(len(some)) or decode(some))
    assert "".join(pieces(tokenizer, tokens)) == decode(tokens)
    assert max(lengths) < 40


def test_a_huge_text_is_tokenized_in_parts_with_the_same_result(tokenizer):
    text = "The ferry, 1914 tonnes, sails to Zürich.\n    def f(x):\n" * 25_000
    parts = list(cut_between_words(text))
    assert len(parts) > 2
    whole = tokenizer.encode(text, special_tokens=False)
    assert tokenizer.encode_pieces(parts, special_tokens=False) == whole
