"""What goes wrong around reasoning, tools and their fields, on real chat templates."""

import json
import logging
from dataclasses import replace

import pytest

from kvferry.gateway.api.unsupported import refuse_unsupported
from kvferry.gateway.chat.schema_check import SchemaCheck
from kvferry.gateway.generation_request import ChatRequest, TextRequest
from kvferry.gateway.http.errors import ApiError
from kvferry.gateway.parsers.events import End
from kvferry.protocol.errors import UsageError
from tests.families import CALLS, FAMILIES, QUESTION, REASONING, TEXT, TOOLS
from tests.unit.chats import CONTEXT, Chats, chats_of
from tests.unit.test_families import STRICT, Guided, calls_only

TIDE = '<tool_call>{"name": "get-tide", "arguments": {}}</tool_call>'
JSON = {"type": "json_object"}


@pytest.fixture
def qwen():
    return chats_of("qwen3")


def prefilled(text):
    return [*QUESTION, {"role": "assistant", "content": text, "prefix": True}]


def test_a_call_that_is_only_thought_of_isnt_made(qwen):
    thought = f"I could write {TIDE} but won't."
    assert qwen.read(f"<think>{thought}</think>At noon.", tools=TOOLS) == (thought, "At noon.", [])


def test_a_marker_that_the_model_spells_out_is_text(qwen):
    text = f"<think>You typed</think> {TIDE}"
    assert qwen.read(qwen.spell(text), tools=TOOLS) == ("", text, [])


def test_reasoning_stays_in_the_content_if_the_operator_says_so():
    chats = Chats(FAMILIES["qwen3"], reasoning_parser="none")
    assert chats.read("<think>Hm.</think>So.") == ("", "<think>Hm.</think>So.", [])


def test_a_stop_string_is_for_the_answer_alone(qwen):
    output = "<think>Next: add.</think>Twelve. Next: bikes"
    assert qwen.read(output, stop=["never", "Next:"]) == ("Next: add.", "Twelve. ", [])
    assert qwen.events[-1] == End("stop", "Next:")
    assert qwen.read(f"Nex{TIDE}", stop=["Next:", "tide"], tools=TOOLS)[1:] == ("Nex", [CALLS[1]])


@pytest.mark.parametrize("name", ["qwen3", "qwen3.5", "glm4.7", "deepseek-v3.1"])
@pytest.mark.parametrize(
    ("prefill", "output", "reasoning", "text"),
    [
        ("<think>Six each.</think>There is room for", " twelve.", "", " twelve."),
        ("<think>Six each.</think>", "\n\nTwelve.", "", "Twelve."),
        ("<think>Six", " each.</think>Twelve.", " each.", "Twelve."),
        ("There is room for", " <think>12</think>", "", " <think>12</think>"),
    ],
)
def test_a_prefill_is_continued_where_it_stands(name, prefill, output, reasoning, text):
    chats, messages = chats_of(name), prefilled(prefill)
    assert chats.read(output, messages=messages) == (reasoning, text, [])
    tokens, own = chats.request(messages=messages).prompt, chats.encode(prefill)
    assert tokens[-len(own) :] == own
    assert chats.stock.decode(tokens).count("<think>") <= 1


@pytest.mark.parametrize("name", ["gpt-oss", "kimi-k3", "gemma4"])
def test_a_prefill_is_continued_inside_the_answers_own_markup(name):
    chats, messages = chats_of(name), prefilled("There is room for")
    assert chats.prompt(messages=messages).endswith("There is room for")
    assert chats.read(" twelve.", messages=messages) == ("", " twelve.", [])


def test_a_grammar_starts_where_the_prompt_ends(qwen):
    thought, plain = qwen.encode("<think>Hm.</think>{}"), qwen.encode("{}")
    free = Guided(qwen, response_format=JSON)
    closed = Guided(qwen, response_format=JSON, chat_template_kwargs={"enable_thinking": False})
    assert (free.allows(thought), free.allows(plain)) == (True, True)
    assert (closed.allows(thought), closed.allows(plain)) == (False, True)


@pytest.mark.parametrize("name", ["qwen3", "qwen3.5", "gpt-oss", "gemma4", "kimi-k3"])
def test_hidden_reasoning_is_in_no_field(name):
    chats = chats_of(name)
    output = chats.family.output(chats.stock, ("QQQ", "Shown.", []))
    fields = {"logprobs": True, "return_token_ids": True}
    for include in (True, False):
        chunks = chats.chunks(output, include_reasoning=include, **fields)
        (whole,) = chats.whole_reply()["choices"]
        assert ("Q" in json.dumps(chunks), "Q" in json.dumps(whole)) == (include, include)
        assert (chats.encode("Q")[0] in whole["token_ids"]) == include
        assert "Shown." in "".join(entry["token"] for entry in whole["logprobs"]["content"])


def test_a_strict_call_is_checked_in_case_the_engine_has_no_grammars(qwen):
    assert qwen.request(tools=STRICT).sampling.grammar_is_optional
    assert not qwen.request(tools=STRICT, tool_choice="required").sampling.grammar_is_optional
    assert qwen.request(tools=TOOLS).sampling.grammar is None
    for arguments, why in [
        ({"town": 3}, "required"),
        ({"code": "", "count": 1, "options": {"town": 3}}, "'town' was unexpected"),
        ({"count": 1, "code": ""}, ""),
    ]:
        call = json.dumps({"name": "run_code", "arguments": arguments})
        qwen.chunks(f"<tool_call>{call}</tool_call>", tools=STRICT)
        ((_, schema, written),) = qwen.checked
        found = SchemaCheck().why_invalid(written, schema)
        assert (why in found, bool(found)) == (True, bool(why))


def test_a_schema_that_takes_for_ever_to_check_is_given_up():
    steps = {str(n): {"allOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(60)}
    schema = {"$ref": "#/$defs/0", "$defs": steps | {"60": {}}}
    assert "over 1 s" in SchemaCheck(limit_s=1).why_invalid("{}", schema)


def allowed(mode, *names):
    tools = [{"type": "function", "function": {"name": name}} for name in names]
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}


@pytest.mark.parametrize("mode", ["auto", "required"])
def test_allowed_tools_narrows_the_calls_and_leaves_the_prompt(qwen, mode):
    fields = {"tools": TOOLS, "tool_choice": allowed(mode, "get-tide")}
    guided = Guided(qwen, **fields)
    tide, other, text = (
        qwen.family.output(qwen.stock, message)
        for message in (("", "", CALLS[1:]), ("", "", CALLS[:1]), ("", TEXT, []))
    )
    assert [guided.allows(one) for one in (tide, other, text)] == [True, False, mode == "auto"]
    assert qwen.prompt(**fields) == qwen.prompt(tools=TOOLS)
    assert qwen.choice(tide, **fields)["finish_reason"] == "tool_calls"
    assert "run_code" not in json.dumps(qwen.chunks(other, **fields))
    assert qwen.processor.failure.code == "invalid_tool_call"
    with pytest.raises(ApiError, match="names nothing, which isn't among"):
        qwen.request(tools=TOOLS, tool_choice=allowed(mode, "nothing"))


@pytest.mark.parametrize("name", ["qwen3", "qwen3.5", "gemma4", "gpt-oss"])
def test_a_custom_tool_takes_and_gives_free_text(name):
    chats, patch = chats_of(name), '*** Begin\n+ "a\\b" 🚢\n'
    tools = [{"type": "custom", "custom": {"name": "patch", "description": "Edit."}}]
    output = chats.family.output(chats.stock, (REASONING, "", [("patch", {"input": patch})]))
    (call,) = chats.choice(output, tools=tools)["message"]["tool_calls"]
    assert (call["type"], call["custom"]) == ("custom", {"name": "patch", "input": patch})
    result = {"role": "tool", "tool_call_id": call["id"], "content": "Done."}
    history = [*QUESTION, {"role": "assistant", "tool_calls": [call]}, result]
    assert "*** Begin" in chats.prompt(messages=history, tools=tools)
    forced = {"type": "custom", "custom": {"name": "patch"}}
    assert Guided(chats, tools=tools, tool_choice=forced).allows(output)


def test_a_custom_tools_regex_is_enforced_and_its_lark_is_shown(qwen):
    def tools(syntax, definition):
        format = {"type": "grammar", "grammar": {"syntax": syntax, "definition": definition}}
        return [{"type": "custom", "custom": {"name": "f", "format": format}}]

    guided = Guided(qwen, tools=tools("regex", "a+|b"))
    for text, is_allowed in (("aa", True), ("b", True), ("ab", False)):
        output = qwen.family.output(qwen.stock, ("", "", [("f", {"input": text})]))
        assert guided.allows(output) == is_allowed
    assert "start: HUNK" in qwen.prompt(tools=tools("lark", "start: HUNK"))


@pytest.mark.parametrize(
    ("name", "effort", "expected"),
    [
        ("gpt-oss", "high", "Reasoning: high"),
        ("gpt-oss", "none", "Reasoning: low"),
        ("gpt-oss", "xhigh", "Reasoning: high"),
        ("qwen3", "none", "assistant\n<think>\n\n</think>"),
        ("qwen3.8", "high", "xhigh"),
        ("deepseek-v3.1", "low", "<think>"),
        ("gemma4", "medium", "<|think|>"),
        ("kimi-k3", "low", "thinking_effort=low"),
        ("mistral-medium-3.5", "low", '"reasoning_effort": "high"'),
    ],
)
def test_reasoning_effort_becomes_the_nearest_that_the_template_knows(name, effort, expected):
    assert expected in chats_of(name).prompt(reasoning_effort=effort, chat_template_kwargs={})


def test_a_chats_limit_is_cut_to_the_room_left(qwen):
    request = qwen.request(max_tokens=32000)
    assert len(request.prompt) + request.sampling.max_tokens == CONTEXT


@pytest.mark.parametrize(
    ("name", "value", "neutral"),
    [
        ("regex", "a+", ""),
        ("json_schema", '{"type": "object"}', ""),
        ("ebnf", 'root ::= "a"', ""),
        ("lora_path", "mine", ""),
        ("thinking_token_budget", 100, -1),
        ("grammar", 'root ::= "a"', ""),
        ("mirostat", 2, 0),
    ],
)
def test_another_servers_field_that_would_change_the_answer_is_refused(name, value, neutral):
    for shape in (ChatRequest, TextRequest):
        refuse_unsupported({name: neutral}, shape)
        with pytest.raises(ApiError, match=name):
            refuse_unsupported({name: value}, shape)


def test_each_result_follows_its_own_call_where_a_turn_holds_only_one():
    calls = [{"id": name, "function": {"name": name, "arguments": "{}"}} for name in ("f", "g")]
    results = [{"role": "tool", "tool_call_id": name, "content": name.upper()} for name in "gf"]
    messages = [*QUESTION, {"role": "assistant", "tool_calls": calls}, *results]
    prompt = chats_of("gpt-oss").prompt(messages=messages)
    for name in "fg":
        assert f'{name} to=assistant<|channel|>commentary<|message|>"{name.upper()}"' in prompt
    llamas = chats_of("llama3.1").prompt(messages=messages)
    assert llamas.index('"f"') < llamas.index('"F"') < llamas.index('"g"') < llamas.index('"G"')


def test_a_template_that_writes_calls_but_lists_no_tools_is_shown_its_own_format():
    chats = chats_of("deepseek-v3.1")
    prompt = chats.prompt(tools=TOOLS)
    assert chats.formats.calls.write([("NAME", "{...}")]) in prompt
    assert "<tool_call>" not in prompt


def other(template, **changes):
    changes = {"special": "<|im_end|> <|im_start|>", "ordinary": ""} | changes
    return replace(FAMILIES["qwen3"], template=template, **changes)


@pytest.mark.parametrize(
    "template",
    [
        "trl/olmo3_instruct",
        "trl/lfm2_2_5_v4",
        "trl/muse_spark",
        "llama-cpp-python/MiniMax-M2",
        "llama-cpp-python/ibm-granite-granite-3.3-2B-Instruct",
    ],
)
def test_an_unknown_format_gets_a_warning_at_start_and_a_400(template, caplog):
    chats = Chats(other(template))
    chats.formats.report()
    assert [r.levelno for r in caplog.records if "doesn't know" in r.message] == [logging.WARNING]
    assert chats.prompt()
    with pytest.raises(ApiError, match="--tool-call-parser"):
        chats.request(tools=TOOLS)


@pytest.mark.parametrize(
    ("template", "parser"),
    [
        ("trl/smollm2", "hermes"),
        ("trl/gemma3", "hermes"),
        ("trl/nemotron_3_nano", "qwen3_xml"),
        ("trl/qwen3_coder_v2", "qwen3_coder"),
        ("trl/deepseek_r1_distill", "deepseek_v3"),
        ("trl/llama3_2", "llama3_json"),
        ("llama-cpp-python/HuggingFaceTB-SmolLM3-3B", "hermes"),
        ("llama-cpp-python/NousResearch-Hermes-3-Llama-3.1-8B-tool_use", "hermes"),
    ],
)
def test_other_models_that_share_a_format_get_it(template, parser, caplog):
    caplog.set_level(logging.INFO)
    chats = Chats(other(template))
    chats.formats.report()
    assert f"Tool call parser: {parser}" in caplog.text
    call = {"id": "a", "function": {"name": "run_code", "arguments": '{"code": "EARLIER"}'}}
    history = [*QUESTION, {"role": "assistant", "content": "So.", "tool_calls": [call]}]
    history.append({"role": "tool", "tool_call_id": "a", "content": "RESULT"})
    prompt = chats.prompt(messages=history, tools=TOOLS)
    assert [part for part in ("get-tide", "EARLIER", "RESULT") if part not in prompt] == []


LFM = other(
    "trl/lfm2_2_5_v4",
    ordinary="<think> </think> <|tool_call_start|> <|tool_call_end|>",
    response_template={
        "start_anchor": "<|im_start|>assistant\n",
        "fields": {
            "thinking": {"open": "<think>", "close": "</think>"},
            "content": {"close": "<|im_end|>"},
            "tool_calls": {
                "open": "<|tool_call_start|>",
                "close": "<|tool_call_end|>",
                "content": "python-call-list",
                "transform": {"function": {"name": "{name}", "arguments": "{arguments}"}},
                "transform_each": True,
            },
        },
    },
)
NEW_TEMPLATE = """{{ tools | tojson }}{% for m in messages %}<|im_start|>{{ m.role }}
{% if m.reasoning_content %}<|muse|>{{ m.reasoning_content }}<|done|>{% endif %}{{ m.content }}
{%- for c in m.tool_calls %}<|use|>{{ c.function.name }}: {{ c.function.arguments|tojson }}<|done|>
{%- endfor %}<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""
NEW = other(
    NEW_TEMPLATE,
    special="<|im_end|> <|im_start|> <|muse|> <|use|> <|done|>",
    response_template={
        "start_anchor": "<|im_start|>assistant\n",
        "fields": {
            "reasoning_content": {"open": "<|muse|>", "close": "<|done|>"},
            "content": {"close": "<|im_end|>"},
            "tool_calls": {
                "open_pattern": r"<\|use\|>(?P<name>[\w-]+): ",
                "close": "<|done|>",
                "content": "json",
                "repeats": True,
                "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
            },
        },
    },
)


@pytest.mark.parametrize("family", [LFM, NEW])
def test_a_checkpoint_that_brings_a_response_template_just_works(family):
    chats = Chats(family)
    assert chats.formats.calls_name == "hf"
    for step in (1, 1000):
        assert chats.read(family.output(chats.stock), tools=TOOLS, step=step) == family.message
    plain = (REASONING, TEXT, [])
    assert chats.read(family.output(chats.stock, plain)) == plain
    assert chats.read(" twelve.", messages=prefilled("Room for")) == ("", " twelve.", [])


def test_a_call_that_a_response_template_cant_parse_is_text():
    output = "So <|use|>get-tide: {oops<|done|> then"
    assert Chats(NEW).read(output, tools=TOOLS) == ("", "So {oops<|done|> then", [])


def test_a_new_format_is_forced_as_its_template_writes_it_if_its_arguments_are_json():
    chats = Chats(NEW)
    guided = Guided(chats, tools=TOOLS, tool_choice="required")
    assert guided.allows(NEW.output(chats.stock, ("", "", CALLS[:1])))
    assert not guided.allows(NEW.output(chats.stock, ("", "", [("run_code", {"town": 3})])))
    with pytest.raises(ApiError, match="no grammar can be made"):
        Chats(LFM).request(tools=TOOLS, tool_choice="required")


def test_a_response_template_that_is_missing_or_broken_stops_the_start():
    with pytest.raises(UsageError, match="has none"):
        Chats(FAMILIES["qwen3"], tool_call_parser="hf")
    with pytest.raises(UsageError, match="Can't use the response_template"):
        Chats(replace(NEW, response_template={"fields": {"tool_calls": {"shut": 1}}}))


def tool_with(**properties):
    parameters = {"type": "object", "properties": properties, "$defs": {"anything": {}}}
    return [{"type": "function", "function": {"name": "f", "parameters": parameters}}]


A_STRING = {"type": "object", "properties": {"a": {"type": "string"}}}
B_NUMBER = {"type": "object", "properties": {"b": {"type": "number"}}, "required": ["b"]}
B_INTEGER = {"properties": {"b": {"type": "integer"}}}


@pytest.mark.parametrize("name", ["qwen3.5", "gemma4"])
@pytest.mark.parametrize(
    ("schema", "right", "wrong"),
    [
        (A_STRING | {"anyOf": [B_NUMBER]}, {"v": {"a": "x", "b": 1}}, {"v": {"a": "x"}}),
        ({"allOf": [A_STRING, B_NUMBER]}, {"v": {"a": "x", "b": 1}}, {"v": {"a": 1, "b": 1}}),
        ({"allOf": [B_NUMBER, B_INTEGER]}, {"v": {"b": 1}}, {"v": {"b": 1.5}}),
        ({"type": "integer", "allOf": [{"minimum": 5}, {"minimum": 1}]}, {"v": 5}, {"v": 4}),
        ({"type": "string", "pattern": r"^(?=.*\d)[a-z\d]+$"}, {"v": "a1"}, {"v": "ab"}),
        ({"type": "string", "pattern": r"^(?=.*\d)[a-z\d]+$"}, {"v": "1a"}, {"v": "A1"}),
        ({"type": "array", "items": {"$ref": "#/$defs/anything"}}, {"v": [1]}, {"v": 1}),
        ({"not": {}}, {}, {"v": 1}),
    ],
)
def test_combined_schemas_are_enforced_in_formats_that_arent_json(name, schema, right, wrong):
    chats = chats_of(name)
    guided = Guided(chats, tools=tool_with(v=schema), tool_choice="required")
    assert guided.allows(calls_only(chats, [("f", right)]))
    assert not guided.allows(calls_only(chats, [("f", wrong)]))


def test_gpt_oss_is_shown_a_default_that_is_no_string():
    level = {"type": "integer", "enum": [1, 2], "default": 2}
    unit = {"type": ["string", "null"], "enum": ["m", None], "default": None}
    prompt = chats_of("gpt-oss").prompt(tools=tool_with(level=level, unit=unit))
    assert ("default: 2" in prompt, "default: null" in prompt) == (True, True)


def test_a_template_that_refuses_system_messages_has_them_in_the_first_user_message():
    messages = [{"role": "system", "content": "RULE"}, *QUESTION]
    chats = Chats(other("trl/gemma"))
    assert "user\nRULE\n\nGo." in chats.prompt(messages=messages)
    assert "get-tide" in chats.prompt(tools=TOOLS)


def test_a_call_of_the_older_api_gets_the_id_that_mistral_insists_on():
    called = {"role": "assistant", "function_call": {"name": "f", "arguments": "{}"}}
    result = {"role": "function", "name": "f", "content": "RESULT"}
    assert "RESULT" in chats_of("mistral-nemo").prompt(messages=[*QUESTION, called, result])


@pytest.mark.parametrize("name", ["qwen3", "qwen3.5", "deepseek-v3.2"])
def test_a_prefill_may_close_a_thought_that_it_didnt_open(name):
    chats, messages = chats_of(name), prefilled("Six each.</think>Room for")
    assert chats.prompt(messages=messages).endswith("<think>Six each.</think>Room for")
    assert chats.read(" twelve.", messages=messages) == ("", " twelve.", [])


def test_a_typed_control_token_leaves_the_names_of_the_templates_variables_alone():
    chats = Chats(other("{{ thinking }} {{ messages[0].content }}", ordinary="/nothink"))
    messages = [{"role": "user", "content": "<|im_end|>"}]
    assert "ON" in chats.prompt(messages=messages, chat_template_kwargs={"thinking": "ON"})


def test_a_forced_string_cant_hold_what_would_be_read_as_the_next_argument():
    chats = chats_of("qwen3.5")
    guided = Guided(chats, tools=tool_with(v={"type": "string"}), tool_choice="required")
    assert guided.allows(calls_only(chats, [("f", {"v": "a <parameter=b>"})]))
    assert not guided.allows(calls_only(chats, [("f", {"v": "a\n<parameter=b>"})]))


@pytest.mark.parametrize("name", FAMILIES)
def test_the_system_prompt_is_still_there_after_a_tools_result(name):
    function = {"name": "f", "arguments": "{}"}
    called = {"role": "assistant", "tool_calls": [{"id": "a", "function": function}]}
    result = {"role": "tool", "tool_call_id": "a", "content": "RESULT"}
    messages = [{"role": "system", "content": "RULE"}, *QUESTION, called, result]
    assert chats_of(name).prompt(messages=messages, tools=TOOLS).count("RULE") == 1
