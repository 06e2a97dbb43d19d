"""From the model's output to a response and its numbered events.

Each event of the parser makes its own events here, so they don't depend on how tokens were batched.
"""

import time
from collections.abc import Callable
from typing import Any

from msgspec import UNSET
from msgspec.json import encode
from msgspec.structs import replace

from kvferry.gateway.api.adapter import Adapter, ReplyContext, named_event
from kvferry.gateway.api.chat import TokenLogprob, token_logprobs
from kvferry.gateway.api.responses.events import ResponseEvent
from kvferry.gateway.api.responses.ids import output_id
from kvferry.gateway.api.responses.output import (
    CustomCallItem,
    FunctionCallItem,
    IncompleteDetails,
    InputTokenDetails,
    ItemStatus,
    MessageItem,
    OutputItem,
    OutputText,
    OutputTokenDetails,
    ReasoningItem,
    ReasoningText,
    ResponseError,
    ResponseObject,
    ResponseStatus,
    ResponseUsage,
    SearchCallItem,
)
from kvferry.gateway.api.responses.reasoning import encode_reasoning
from kvferry.gateway.api.responses.request import EchoedOptions, ResponsesRequest
from kvferry.gateway.api.responses.tools import OfferedSearch, qualified_name, with_namespaces
from kvferry.gateway.generation_request import CalledFunction, fields_of
from kvferry.gateway.http.errors import ApiError
from kvferry.gateway.output_processor import OutputDelta
from kvferry.gateway.parsers.events import Arguments, CallStart, End, Event, Reasoning, Text

OVERFLOW_CODES = ("context_length_exceeded", "too_long")

_CONTENT_EVENTS: dict[type[OutputItem], str] = {
    MessageItem: "response.output_text",
    ReasoningItem: "response.reasoning_text",
    FunctionCallItem: "response.function_call_arguments",
    CustomCallItem: "response.custom_tool_call_input",
}


class ResponseEncoder(Adapter[ResponsesRequest]):
    """Methods that return bytes return server-sent events. One item is open at a time."""

    def __init__(self, body: ResponsesRequest, context: ReplyContext) -> None:
        super().__init__(body, context)
        self.sequence_number = 0
        """That of the next event."""
        self.completed_at: int | None = None
        """`stream_end` reads the clock, unless a replay has set this."""
        self._options = options = body.options
        if sampling := context.sampling:
            self._options = replace(options, temperature=sampling.temperature, top_p=sampling.top_p)
        self._status: ResponseStatus = "in_progress"
        self._error: ResponseError | None = None
        self._done: list[OutputItem] = []
        self._open: OutputItem | None = None
        self._pieces: list[str] = []
        self._logprobs: list[TokenLogprob] = []
        self._delta_template = b""
        self._held_tokens = 0
        """Tokens that have made no event yet. They count for whatever the next event is."""
        self._held_logprobs: list[TokenLogprob] = []
        self._reasoning_tokens = 0

    def gather(self, deltas: list[OutputDelta]) -> None:
        self.chunks(deltas)

    def whole_reply(self) -> ResponseObject:
        self.stream_end()
        return self.response()

    def stream_start(self) -> bytes:
        if self._options.background:
            queued = self.response("queued")
            events = self._event("response.created", response=queued)
            events += self._event("response.queued", response=queued)
        else:
            events = self._event("response.created", response=self.response())
        return events + self._event("response.in_progress", response=self.response())

    def chunks(self, deltas: list[OutputDelta]) -> bytes:
        events = []
        for delta in deltas:
            self._held_tokens += len(delta.tokens)
            if delta.logprobs:
                self._held_logprobs += token_logprobs(delta, self._context.tokenizer)
            for event in delta.events:
                events.append(self._add(event))
                self._held_tokens, self._held_logprobs = 0, []
        return b"".join(events)

    def text_encoder(self) -> Callable[[str], bytes]:
        return self._add_text

    def stream_end(self) -> bytes:
        if self._status == "completed":
            self.completed_at = self.completed_at or int(time.time())
        return self._event(f"response.{self._status}", response=self.response())

    def stream_error(self, error: ApiError) -> bytes:
        """The open item gets no `done` event, at which an agent would run half a call."""
        detail = error.body().error
        if error.code in OVERFLOW_CODES:
            detail.code = "context_length_exceeded"
            self._error = ResponseError("context_length_exceeded", detail.message)
        elif error.status == 429:
            self._error = ResponseError("rate_limit_exceeded", detail.message)
        else:  # Codex retries any code but `invalid_prompt`.
            is_retried = error.status >= 500
            self._error = ResponseError(
                "server_error" if is_retried else "invalid_prompt", detail.message
            )
        self._status = "failed"
        fields = {"code": detail.code, "message": detail.message, "param": detail.param}
        return self._event("error", error=detail, **fields) + self.stream_end()

    def response(self, status: ResponseStatus | None = None) -> ResponseObject:
        """The response as it stands, or as it would with this status."""
        status = status or self._status
        is_running = status in ("queued", "in_progress")
        output = list(self._done)
        if self._open:
            output.append(self._filled(self._open, "in_progress" if is_running else "incomplete"))
        return ResponseObject(
            **fields_of(self._options, EchoedOptions),
            id=self._context.id,
            model=self._context.model,
            status=status,
            completed_at=self.completed_at if status == "completed" else None,
            error=self._error,
            incomplete_details=IncompleteDetails() if status == "incomplete" else None,
            output=output,
            usage=None if is_running or self._error else self._usage(),
        )

    def _add(self, event: Event) -> bytes:
        match event:
            case Text(text):
                return self._add_scored_text(text) if self._held_logprobs else self._add_text(text)
            case Reasoning(text):
                self._reasoning_tokens += self._held_tokens
                if type(self._open) is ReasoningItem:
                    return self._delta(text)
                opening = self._close() + self._start(ReasoningItem(*self._head("rs")))
                return opening + self._delta(text)
            case Arguments() if type(self._open) is SearchCallItem:  # It has no delta events.
                self._pieces.append(event.text)
                return b""
            case Arguments():
                return self._delta(event.text)
            case CallStart():
                return self._close() + self._start(self._call(event))
            case End():
                return self._finish(event)

    def _add_text(self, text: str) -> bytes:
        """The path of nearly every token, for text without log-probabilities."""
        if type(self._open) is not MessageItem:
            return self._open_message() + self._delta(text)
        return self._delta(text)

    def _add_scored_text(self, text: str) -> bytes:
        opening = b"" if type(self._open) is MessageItem else self._open_message()
        self._pieces.append(text)
        self._logprobs += self._held_logprobs
        return opening + self._content_event("delta", delta=text, logprobs=self._held_logprobs)

    def _finish(self, end: End) -> bytes:
        is_cut = end.finish == "length"
        self._status = "incomplete" if is_cut else "completed"
        opening = b"" if self._open else self._open_message()
        is_call = not isinstance(self._open, MessageItem | ReasoningItem)
        is_whole = end.has_calls if is_call else not is_cut
        return opening + self._close("completed" if is_whole else "incomplete")

    def _head(self, prefix: str) -> tuple[str, ItemStatus]:
        return output_id(prefix, self._context.id, len(self._done)), "in_progress"

    def _call(self, start: CallStart) -> OutputItem:
        call_id = output_id("call", self._context.id, len(self._done))
        tools = {
            qualified_name(namespace, tool.name): (namespace, tool)
            for namespace, tool in with_namespaces(self._options.tools)
        }
        namespace, tool = tools.get(start.name, (None, None))
        if isinstance(tool, OfferedSearch):
            return SearchCallItem(*self._head("tsc"), call_id)
        name = tool.name if tool else start.name
        if start.is_custom:
            return CustomCallItem(*self._head("ctc"), call_id, name, namespace or UNSET)
        return FunctionCallItem(*self._head("fc"), call_id, name, namespace or UNSET)

    def _open_message(self) -> bytes:
        return self._close() + self._start(MessageItem(*self._head("msg")))

    def _start(self, item: OutputItem) -> bytes:
        self._open, self._pieces, self._logprobs = item, [], []
        events = self._event("response.output_item.added", output_index=len(self._done), item=item)
        if isinstance(item, MessageItem | ReasoningItem):
            part = OutputText("") if isinstance(item, MessageItem) else ReasoningText("")
            events += self._event("response.content_part.added", **self._place(), part=part)
        if type(item) in _CONTENT_EVENTS:
            self._delta_template = self._make_delta_template(item)
        return events

    def _make_delta_template(self, item: OutputItem) -> bytes:
        """A delta event of this item, with `%d` for its number and `%b` for its text in JSON."""
        event = ResponseEvent(
            f"{_CONTENT_EVENTS[type(item)]}.delta", -1, **self._place(), delta="?"
        )
        if isinstance(item, MessageItem):
            event.logprobs = []
        return named_event(event.type, event).replace(b":-1,", b":%d,", 1).replace(b'"?"', b"%b", 1)

    def _delta(self, text: str) -> bytes:
        self._pieces.append(text)
        self.sequence_number = (number := self.sequence_number) + 1
        return self._delta_template % (number, encode(text))

    def _close(self, status: ItemStatus = "completed") -> bytes:
        if not self._open:
            return b""
        match item := self._filled(self._open, status):
            case MessageItem(content=[part]):
                events = self._content_event("done", text=part.text, logprobs=part.logprobs)
            case ReasoningItem(content=[thought]):
                events = self._content_event("done", text=thought.text)
            case FunctionCallItem():
                events = self._content_event("done", name=item.name, arguments=item.arguments)
            case CustomCallItem():
                events = self._content_event("done", input=item.input)
            case _:
                events = b""
        if isinstance(item, MessageItem | ReasoningItem):
            place = self._place()
            events += self._event("response.content_part.done", **place, part=item.content[0])
        events += self._event("response.output_item.done", output_index=len(self._done), item=item)
        self._done.append(item)
        self._open = None
        return events

    def _filled(self, item: OutputItem, status: ItemStatus) -> OutputItem:
        text = "".join(self._pieces)
        match item:
            case MessageItem():
                return replace(item, status=status, content=[OutputText(text, self._logprobs[:])])
            case ReasoningItem():
                is_wanted = "reasoning.encrypted_content" in self._options.include
                encoded = encode_reasoning(text) if is_wanted else UNSET
                content = [ReasoningText(text)]
                return replace(item, status=status, content=content, encrypted_content=encoded)
            case FunctionCallItem():
                return replace(item, status=status, arguments=text)
            case CustomCallItem():
                return replace(item, status=status, input=text)
            case SearchCallItem():
                return replace(item, status=status, arguments=CalledFunction("", text).parsed())

    def _usage(self) -> ResponseUsage:
        prompt, cached, output = self._context.count_tokens()
        reasoning = OutputTokenDetails(self._reasoning_tokens)
        return ResponseUsage(prompt, InputTokenDetails(cached), output, reasoning, prompt + output)

    def _place(self) -> dict[str, Any]:
        """The fields by which an event names the open item, and its part if it has parts."""
        assert self._open
        place = {"item_id": self._open.id, "output_index": len(self._done)}
        has_parts = isinstance(self._open, MessageItem | ReasoningItem)
        return place | {"content_index": 0} if has_parts else place

    def _content_event(self, step: str, **fields: Any) -> bytes:
        assert self._open
        return self._event(f"{_CONTENT_EVENTS[type(self._open)]}.{step}", **self._place(), **fields)

    def _event(self, type: str, **fields: Any) -> bytes:
        self.sequence_number += 1
        return named_event(type, ResponseEvent(type, self.sequence_number - 1, **fields))
