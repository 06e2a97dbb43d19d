"""From a chat's messages to its prompt, in which only the template makes control tokens."""

import re
from dataclasses import dataclass
from typing import Any

from kvferry.gateway.chat.formats import ChatFormats
from kvferry.gateway.chat.template_fixes import fit_to_template
from kvferry.gateway.chat.template_probe import Turn, effort_variables
from kvferry.gateway.chat.tools import CUSTOM_ARGUMENT, for_template
from kvferry.gateway.generation_request import ChatMessage, ChatRequest, Part
from kvferry.gateway.http.body_reader import check_structure
from kvferry.gateway.http.errors import ApiError
from kvferry.gateway.parsers.config import Position, position_after
from kvferry.gateway.parsers.formats import ReasoningFormat, any_of, words
from kvferry.models.control_tokens import MOST_SPELLINGS, ControlTokens, Escaper
from kvferry.models.tokenizer import ChatTemplateError, Tokenizer

_ROLES = {"developer": "system", "function": "tool"}
_ATTACHMENTS = {
    "image": "An image",
    "image_url": "An image",
    "document": "A file",
    "file": "A file",
    "input_audio": "A recording",
}
_LEFT_OUT = "[{} was left out here, because this model reads only text.]"
_NO_CONTROL = ControlTokens(())


@dataclass(frozen=True)
class Prompt:
    pieces: list[str]
    """No token may span two pieces. There are several only if the client spelt a control token."""
    position: Position
    prefill: str

    @property
    def text(self) -> str:
        return "".join(self.pieces)


def render_prompt(request: ChatRequest, tokenizer: Tokenizer, formats: ChatFormats) -> Prompt:
    calls = (call for message in request.messages for call in message.calls)
    called = (call.function.arguments for call in calls if call.function)
    check_structure("The JSON in tool calls", (a.encode() for a in called if isinstance(a, str)))
    escaper = Escaper(formats.control)
    try:
        prompt = _Renderer(request, tokenizer, formats, escaper).render()
    except OverflowError:
        message = f"The chat spells out over {MOST_SPELLINGS} control tokens."
        raise ApiError(400, message, param="messages") from None
    if escaper.has_breaks and not escaper.spellings and len(prompt.pieces) == 1:
        # None was needed, and a template may have sorted or compared the strings that had them.
        return _Renderer(request, tokenizer, formats, Escaper(_NO_CONTROL)).render()
    return prompt


class _Renderer:
    def __init__(
        self, request: ChatRequest, tokenizer: Tokenizer, formats: ChatFormats, escaper: Escaper
    ) -> None:
        self._request = request
        self._tokenizer = tokenizer
        self._formats = formats
        self._escaper = escaper
        self._escape = escaper.escape
        reasoning = formats.reasoning
        # Markers that also delimit turns are never a client's to use.
        self._inline = reasoning if reasoning and not reasoning.answer_opener else None

    def render(self) -> Prompt:
        request, inline = self._request, self._inline
        turns = [self._turn(message) for message in request.messages]
        prefill = ""
        if request.continues and turns[-1]["role"] == "assistant":
            turns[-1]["content"] = prefill = self._prefill(_text(request.messages[-1]))
        if inline and len(turns) > 1 and _has_own_reasoning(prefill, inline):
            # Templates move an earlier turn's reasoning about, or drop it.
            start = _before_reasoning(self._apply(turns[:-1], add_generation_prompt=True), inline)
            text = start + prefill
            is_open = inline.closer not in prefill
            has_text = prefill.partition(inline.closer)[2].strip()
            position = Position.IN_ANSWER if has_text else Position.AFTER_REASONING
            position = Position.IN_REASONING if is_open else position
        else:
            text = self._apply(
                turns,
                add_generation_prompt=request.add_generation_prompt and not request.continues,
                continue_final_message=request.continues,
            )
            position = position_after(text, self._formats.reasoning)
            if request.continues and turns[-1]["content"].strip():
                position = Position.IN_ANSWER
        return Prompt(self._escaper.split(text), position, self._escaper.unescape(prefill))

    def _apply(self, turns: list[Turn], **options: bool) -> str:
        request, formats = self._request, self._formats
        tools = [
            {"type": "function", "function": {k: self._escape(v) for k, v in function.items()}}
            for function in for_template(request)
        ]
        turns, tools = fit_to_template(turns, tools, formats.traits, formats.calls)
        variables = {k: self._escape(v) for k, v in request.chat_template_kwargs.items()}
        if effort := request.reasoning_effort:
            variables = effort_variables(effort, formats.traits.efforts) | variables
        try:
            return self._tokenizer.render_chat(turns, variables, tools=tools or None, **options)
        except ChatTemplateError as error:
            raise ApiError(400, self._escaper.unescape(str(error)), param="messages") from None

    def _turn(self, message: ChatMessage) -> Turn:
        """A message as chat templates expect it."""
        escape, text = self._escape, _text(message)
        role = _ROLES.get(message.role, message.role)
        turn = {"role": role, "content": self._reply(text) if role == "assistant" else escape(text)}
        calls = []
        for call in message.calls:
            if call.custom:
                name, arguments = call.custom.name, {CUSTOM_ARGUMENT: call.custom.input}
            elif call.function:
                name, arguments = call.function.name, call.function.parsed()
            else:
                raise ApiError(400, "A tool call needs `function` or `custom`.", param="messages")
            function: dict[str, Any] = {"name": escape(name), "arguments": escape(arguments)}
            calls.append({"id": escape(call.id or ""), "type": "function", "function": function})
        reasoning = escape(message.reasoning or message.reasoning_content)
        optional = {
            "name": escape(message.name),
            "tool_calls": calls,
            "tool_call_id": escape(message.tool_call_id),
            "reasoning": reasoning,
            "reasoning_content": reasoning,
        }
        return turn | {key: value for key, value in optional.items() if value}

    def _reply(self, text: str) -> str:
        """Escape an assistant's message, but for the markers around its leading reasoning."""
        if not (self._inline and _has_own_reasoning(text, self._inline)):
            return str(self._escape(text))
        space, opener, rest = text.partition(self._inline.opener)
        reasoning, closer, answer = rest.partition(self._inline.closer)
        return f"{space}{opener}{self._escape(reasoning)}{closer}{self._escape(answer)}"

    def _prefill(self, text: str) -> str:
        """A prefill speaks for the model, so it may use the markers of reasoning and of calls."""
        calls, inline = self._formats.calls, self._inline
        if inline and inline.closer in text and inline.opener not in text:
            text = inline.opener + text  # as a model writes it whose prompt has the opener
        allowed = [inline.opener, inline.closer] if inline else []
        if calls and calls.all_openers:
            allowed += [word for markup in calls.markup for word in words(markup) if len(word) > 3]
        parts = re.split(f"({any_of(allowed)})", text)
        parts[::2] = map(self._escape, parts[::2])
        return "".join(parts)


def _has_own_reasoning(text: str, format: ReasoningFormat) -> bool:
    return text.lstrip().startswith(format.opener)


def _before_reasoning(prompt: str, format: ReasoningFormat) -> str:
    """The prompt without the empty reasoning that the template may have opened, or closed."""
    for marker in (format.closer, format.opener):
        if prompt.rstrip().endswith(marker):
            prompt = prompt.rstrip().removesuffix(marker)
    return prompt


def _text(message: ChatMessage) -> str:
    content = message.content
    if content is None and message.role != "assistant":
        raise ApiError(400, f"A {message.role} message needs content.", param="messages")
    if not isinstance(content, list):
        return content or message.refusal or ""
    texts = []
    for part in (Part("text", one) if isinstance(one, str) else one for one in content):
        text = {"text": part.text, "refusal": part.refusal}.get(part.type)
        if message.role in ("tool", "function") and part.type in _ATTACHMENTS:
            # An agent can't take a result back, so refusing it would fail every later turn.
            text = _LEFT_OUT.format(_ATTACHMENTS[part.type])
        if text is None:
            why = f"Content parts must be text with a `text` field; one is {part.type!r}."
            raise ApiError(400, why, param="messages")
        texts.append(text)
    return "\n".join(texts)
