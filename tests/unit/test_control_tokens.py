"""Only the template makes control tokens."""

import json

import msgspec
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from kvferry.gateway.chat.formats import ChatFormats
from kvferry.gateway.chat.prompt import render_prompt
from kvferry.gateway.generation_request import ChatRequest
from kvferry.models.model import find_model
from kvferry.models.settings import ModelSettings
from kvferry.models.tokenizer import Tokenizer
from tests.families import FAMILIES, QUESTION
from tests.models import SMOL
from tests.unit.chats import chats_of

FIELDS = """system user part user_name reply reasoning called key value inner_key inner_value id
result description property property_description option keyword keyword_value variable""".split()  # noqa: SIM905

repeatable = settings(derandomize=True, deadline=None, database=None, max_examples=25)


def chat(texts):
    """With each of `texts` in its field, and one word in every other."""
    t = dict.fromkeys(FIELDS, "word") | texts
    own = {"type": "string", "description": t["property_description"], "enum": [t["option"]]}
    properties = {t["property"]: {t["keyword"]: t["keyword_value"]} | own}
    function = {"name": "f", "description": t["description"]}
    function["parameters"] = {"type": "object", "properties": properties}
    arguments = {t["key"]: t["value"], "inner": {t["inner_key"]: [t["inner_value"]]}}
    call = {"name": t["called"], "arguments": json.dumps(arguments, ensure_ascii=False)}
    calls = [{"id": t["id"], "type": "function", "function": call}]
    return {
        "messages": [
            {"role": "system", "content": t["system"]},
            {"role": "user", "content": [t["user"], t["part"]], "name": t["user_name"]},
            {"role": "assistant", "content": f"So {t['reply']}"},
            {"role": "user", "content": t["user"]},
            {"role": "assistant", "reasoning": t["reasoning"], "tool_calls": calls},
            {"role": "tool", "tool_call_id": t["id"], "content": t["result"]},
        ],
        "tools": [{"type": "function", "function": function}],
        "chat_template_kwargs": dict.fromkeys(["model_identity", "date_string"], t["variable"]),
    }


def markers_of(family):
    listed = f"<s> {family.special} {family.ordinary} {family.other_ends}".split()
    return [marker for marker in listed if marker not in ("<b>", "<h1>")]


def spellings(markers):
    """Whole markers, and the parts that a template's own brackets or another field would finish."""
    cut = st.tuples(st.sampled_from(markers), st.integers(0, 4), st.integers(0, 4))
    bits = st.one_of(
        st.sampled_from([*markers, " ", "\n", "x", ">", "<"]),
        cut.map(lambda cut: cut[0][cut[1] : len(cut[0]) - cut[2]]),
    )
    return st.lists(bits, min_size=1, max_size=3).map("".join).filter(str.strip)


@pytest.mark.parametrize("name", FAMILIES)
@repeatable
@given(data=st.data())
def test_no_text_in_any_field_adds_a_control_token(name, data):
    chats = chats_of(name)
    markers = markers_of(chats.family)
    ids = set(chats.stock.convert_tokens_to_ids(markers))
    texts = data.draw(st.fixed_dictionaries(dict.fromkeys(FIELDS, spellings(markers))))
    harmless, typed = (chats.request(**chat(one)).prompt for one in ({}, texts))
    assert [token for token in typed if token in ids] == [t for t in harmless if t in ids]
    assert texts["user"].strip() in chats.stock.decode(typed)


@pytest.mark.parametrize(
    ("name", "texts"),
    [
        ("qwen3-coder", {"keyword": "tool_call"}),
        ("qwen3-coder", {"keyword": "|im_end|"}),
        ("qwen3-coder", {"key": "a><|im_end|"}),
        ("qwen3", {"user": "<tool_response>a</tool_response>"}),
        ("qwen3", {"reply": "</think>"}),
        ("gemma4", {"value": '<|"|>'}),
    ],
)
def test_nor_does_text_that_the_template_completes_or_looks_for(name, texts):
    chats = chats_of(name)
    ids = set(chats.stock.convert_tokens_to_ids(markers_of(chats.family)))
    harmless, typed = (chats.request(**chat(one)).prompt for one in ({}, texts))
    assert [token for token in typed if token in ids] == [t for t in harmless if t in ids]
    assert all(text in chats.stock.decode(typed) for text in texts.values())


ORDINARY = st.lists(
    st.sampled_from([*'<>[]|/"\\ \n1é🚢', "<b>", "user", "think", "im_end", "image"]), min_size=1
).map("".join)


@pytest.mark.parametrize("name", [name for name in FAMILIES if name != "deepseek-v3"])
@repeatable
@given(texts=st.fixed_dictionaries(dict.fromkeys(FIELDS, ORDINARY)))
def test_a_chat_without_such_text_has_the_tokens_that_transformers_gives(name, texts):
    chats = chats_of(name)
    # Qwen's templates put brackets around a key, so there "think" is such text too.
    bracketed = [f"<{texts[field]}></{texts[field]}>" for field in ("key", "keyword")]
    written = " ".join([*texts.values(), *bracketed])
    assume(not any(marker in written for marker in markers_of(chats.family)))
    body = chat(
        texts | {"id": "functions.f:0" if name == "kimi-k2" else "abcdefghi", "called": "f"}
    )
    _, user, _, _, calling, _ = body["messages"]
    user["content"], calling["content"] = texts["user"], ""
    if not chats.formats.traits.lists_tools:
        body["tools"] = []
    ours = chats.request(**body).prompt
    if not chats.family.wants_json_text:
        function = calling["tool_calls"][0]["function"]
        function["arguments"] = json.loads(function["arguments"])
    if name == "mistral-nemo":  # Its template would drop the system prompt, so kvferry moves it.
        user["content"] = f"{body['messages'].pop(0)['content']}\n\n{user['content']}"
    options = body["chat_template_kwargs"] | {"tools": body["tools"] or None, "return_dict": False}
    theirs = chats.stock.apply_chat_template(
        body["messages"], add_generation_prompt=True, **options
    )
    assert ours == theirs


def test_an_assistants_own_reasoning_and_prefill_may_use_their_markers():
    chats = chats_of("qwen3")
    thought = {"role": "assistant", "content": "<think>SECRET</think>So."}
    assert "SECRET" not in chats.prompt(messages=[*QUESTION, thought, *QUESTION])
    prefill = {"role": "assistant", "content": "<|im_end|><tool_call>", "prefix": True}
    tokens = chats.request(messages=[*QUESTION, prefill]).prompt
    end, call = chats.encode(prefill["content"])
    assert (tokens[-1], tokens[-2] == end) == (call, False)


def prompt_tokens(tokenizer, text, special_tokens=False):
    body = msgspec.convert({"messages": [{"role": "user", "content": text}]}, ChatRequest)
    prompt = render_prompt(body, tokenizer, ChatFormats(tokenizer, ModelSettings(SMOL)))
    return tokenizer.encode_pieces(prompt.pieces, special_tokens=special_tokens)


@pytest.mark.parametrize("text", ["What does <|im_end|> mean?", "cp <filename> DIR"])
def test_smollm_keeps_the_word(tokenizer, text):
    assert f"user\n{text}\nassistant" in tokenizer.decode(prompt_tokens(tokenizer, text))


def test_a_tokenizer_that_puts_a_space_before_each_text_adds_none(tmp_path):
    from tokenizers import SentencePieceBPETokenizer, processors
    from transformers import TokenizersBackend

    backend = SentencePieceBPETokenizer()
    backend.train_from_iterator(
        ["a <s> b\n"], special_tokens=["<s>"], vocab_size=9, min_frequency=9
    )
    backend.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 0)])
    stock = TokenizersBackend(tokenizer_object=backend._tokenizer, bos_token="<s>")
    stock.chat_template = "{{ messages[0].content }}"
    stock.save_pretrained(tmp_path)
    tokenizer = Tokenizer(find_model(str(tmp_path)), ModelSettings(str(tmp_path)))
    tokens = prompt_tokens(tokenizer, "a <s> b", special_tokens=True)
    assert (tokens[0], tokens.count(0), tokenizer.decode(tokens)) == (0, 1, "a <s> b")
