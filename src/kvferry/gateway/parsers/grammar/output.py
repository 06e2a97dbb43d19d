"""The grammar of a whole answer: any reasoning, and then JSON, calls, or text and calls."""

from collections.abc import Collection, Mapping

from kvferry.gateway.parsers.config import ParserConfig, Position
from kvferry.gateway.parsers.families import HARMONY
from kvferry.gateway.parsers.formats import CallFormat, ReasoningFormat
from kvferry.gateway.parsers.grammar.arguments import arguments_rule
from kvferry.gateway.parsers.grammar.lark import ANY_TEXT, Lark, one_of
from kvferry.gateway.parsers.schema import Schema

_GAP = r"/\n{1,2}/?"
_IDS = {"mistral": "/[a-zA-Z0-9]{9}/", "kimi": "/[0-9]{1,6}/", None: "/[0-9]{1,6}/"}
_NO_MARKUP = ReasoningFormat("", "")


def json_grammar(schema: Schema) -> str:
    lark = Lark({})
    return lark.grammar(lark.json(schema))


def make_grammar(
    config: ParserConfig,
    answer: Schema | None,
    tokens: Mapping[str, int],
    *,
    allows_text: bool = False,
    end_tokens: Collection[int] = (),
) -> str:
    """`tokens` are the markers that have one. `end_tokens` are the model's other ways to end its
    turn, since vLLM lets a grammar end only on the tokenizer's own."""
    lark = Lark(tokens)
    writer = _Writer(lark, config)
    ends = f"<[{','.join(map(str, sorted(end_tokens)))}]>?" if end_tokens else ""
    return lark.grammar(f"{writer.reasoning()} {writer.body(answer, allows_text)} {ends}")


class _Writer:
    def __init__(self, lark: Lark, config: ParserConfig) -> None:
        self._lark = lark
        self._config = config
        self._format = config.reasoning or _NO_MARKUP
        self._is_harmony = config.reasoning is HARMONY
        self._in_answer = config.position in (Position.ANSWER_START, Position.IN_ANSWER)
        calls = config.calls if config.tools else None
        # Variants with another notation for arguments are read, but never asked for.
        self._variants = calls and [v for v in calls.variants if v.arguments == calls.arguments]
        self._arguments = {
            name: lark.rule(arguments_rule(lark, calls, tool.grammar_schema))
            for name, tool in config.tools.items()
            if calls
        }

    def reasoning(self) -> str:
        lark, format = self._lark, self._config.reasoning
        if not format:
            return ""
        gap = "" if format.answer_opener else _GAP
        rest = f"{lark.text_then(lark.text_without([format.closer]), format.closer)} {gap}"
        return {
            Position.TURN_START: f"({gap} {lark.literal(format.opener)} {rest})?",
            Position.IN_REASONING: rest,
            Position.AFTER_REASONING: gap,
        }.get(self._config.position, "")

    def body(self, answer: Schema | None, allows_text: bool) -> str:
        lark, format = self._lark, self._format
        opener = "" if self._in_answer else lark.literal(format.answer_opener)
        closer = lark.literal(format.answer_closer)
        choices = []
        if answer is not None:
            choices.append(f"{opener} {lark.json(answer)} {closer}")
        if allows_text:
            choices.append(f"{opener} {lark.text_then(self._text(), format.answer_closer)}")
        if self._is_harmony:
            choices += self._harmony_calls(allows_text)
        elif self._variants and format.answer_closer:
            text = lark.text_then(self._text(), format.answer_closer) if allows_text else closer
            choices.append(f"{opener} {text} {self._calls(self._variants[0])}")
        elif self._variants:
            choices += self._calls_at_once(self._variants[0], allows_text)
            choices += self._calls_after_text() if allows_text else []
        return f"{one_of(choices)} {lark.literal(format.turn_closer)}"

    def _text(self) -> str:
        """It holds nothing that a parser would take for the start of a call."""
        calls, conditions = self._config.calls, []
        if calls and calls.may_skip_opener:
            names = "|".join(name.replace(".", r"\.") for name in self._arguments)
            start = rf'\s*(\{{\s*"name"\s*:\s*"({names})"|\[({names})\()'
            conditions.append(f"~(/{start}/ {ANY_TEXT})")
        return self._lark.text_without(calls.all_openers if calls else (), *conditions)

    def _calls_at_once(self, format: CallFormat, allows_text: bool) -> list[str]:
        announced = [] if allows_text and not format.may_skip_opener else [self._calls(format)]
        # Without its opener, a call couldn't be told from an answer in JSON.
        if format.may_skip_opener and format.is_json_object and not self._config.is_json:
            return [*announced, self._calls(format, given=format.before)]
        return announced

    def _calls_after_text(self) -> list[str]:
        lark, text = self._lark, self._text()
        return [
            f"{lark.text_then(text, opener)} {self._calls(format, given=opener)}"
            for format in self._variants or ()
            for opener in format.openers
            if (format.before + format.head).startswith(opener)
        ]

    def _harmony_calls(self, allows_text: bool) -> list[str]:
        if not self._variants or self._in_answer:
            return []
        lark, calls = self._lark, one_of(map(self._calls, self._variants))
        preamble = lark.literal("<|channel|>commentary<|message|>")
        preamble += f" {lark.text_then(lark.text_without([HARMONY.closer]), HARMONY.closer)}"
        return [f"({preamble})? {calls}" if allows_text else calls]

    def _calls(self, format: CallFormat, given: str = "") -> str:
        """One or more, less the start that is `given` already."""
        first = self._call(format, (format.before + format.head).removeprefix(given))
        more = f"{self._call(format, format.between + format.head)}*"
        is_one = self._config.only_one_call or self._is_harmony
        return f"{first} {'' if is_one else more} {self._lark.literal(format.after)}"

    def _call(self, format: CallFormat, head: str) -> str:
        lark = self._lark
        neck, has_id, after_id = format.neck.partition("<ID>")
        id = f"{_IDS[format.ids]} {lark.literal(after_id)}" if has_id else ""
        starts = (
            f"{lark.around(head, name, neck)} {id} {arguments}"
            for name, arguments in self._arguments.items()
        )
        return lark.rule(f"{one_of(starts)} {lark.literal(format.tail)}")
