"""Reading gpt-oss, whose turn is a series of messages, each with a header that says what it is."""

import re

from kvferry.gateway.parsers.config import ParserConfig, Position
from kvferry.gateway.parsers.event_builder import EventBuilder
from kvferry.gateway.parsers.families import HARMONY
from kvferry.gateway.parsers.scanner import Reading, Scanner

_BODY = "<|message|>"
_FINAL = HARMONY.answer_opener.removesuffix(_BODY)
_ENDS = ("<|end|>", "<|start|>", "<|channel|>")
_CALL_END = "<|call|>"
_RECIPIENT = re.compile(r"to=(functions\.)?([\w.-]+)")
_HEADER_STARTS = (*_ENDS, _BODY, "to=", "<|constrain|>")


def read_harmony(scan: Scanner, config: ParserConfig, out: EventBuilder) -> Reading[None]:
    if config.position is Position.IN_REASONING:
        yield from _read_body(scan, HARMONY.opener, config, out)
    elif config.position is not Position.TURN_START or not (yield from scan.sees(_HEADER_STARTS)):
        yield from _read_body(scan, HARMONY.answer_opener, config, out)
    while True:
        header = yield from scan.text_until((_BODY,))
        if not (yield from scan.take(_BODY)):
            if not scan.is_cut:  # The model went on to its answer without ending the header.
                out.text(header.partition(_FINAL)[2])
            return
        yield from _read_body(scan, header, config, out)


def _read_body(
    scan: Scanner, header: str, config: ParserConfig, out: EventBuilder
) -> Reading[None]:
    recipient = _RECIPIENT.search(header)
    # Without tools its token isn't passed on, so it would be found only where it is spelt out.
    ends = (*_ENDS, _CALL_END) if config.calls else _ENDS
    # Without the prefix it is one of the tools that the model was trained with, such as a browser.
    is_function = recipient and (recipient[1] or recipient[2] in config.tools)
    if recipient and is_function and config.tools:
        out.start_call(recipient[2])
        end = yield from scan.until(ends, out.arguments)
        out.end_call(is_cut=not end and scan.is_cut)
    elif "<|channel|>analysis" in header:
        out.start_reasoning()
        yield from scan.until(ends, out.reasoning)
        out.end_reasoning()
    else:
        yield from scan.until(ends, out.text)
