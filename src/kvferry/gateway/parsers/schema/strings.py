"""The formats and patterns of strings, as llguidance takes them."""

import re

from kvferry.gateway.parsers.schema.types import Schema

_DATE = (
    r"[1-9]\d{3}-(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])"
    r"|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
    r"|[1-9]\d(?:0[48]|[2468][048]|[13579][26])-02-29"
)
_TIME = r"(?:[01]\d|2[0-3]):[0-5]\d:[0-5]\d(?:\.\d+)?(?:Z|[+-](?:[01]\d|2[0-3]):[0-5]\d)"
_HOST = r"(?:[a-zA-Z0-9]+(?:-[a-zA-Z0-9]+)*\.)+[a-zA-Z]{2,}"
_BYTE = r"(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
NAME_FORMATS = {
    "date": f"^(?:{_DATE})$",
    "time": f"^{_TIME}$",
    "date-time": f"^(?:{_DATE})T{_TIME}$",
    "email": rf"^[\w+-]+(?:\.[\w+-]+)*@{_HOST}$",
    "hostname": f"^{_HOST}$",
    "ipv4": rf"^{_BYTE}(?:\.{_BYTE}){{3}}$",
    "uri": rf"^[a-z]+://{_HOST}(?::\d{{1,4}})?(?:/[\w.~/?=&+-]*)?$",
    "uuid": r"^[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}$",
}
"""llguidance has formats for values, but only patterns for names."""
FORMATS = {*NAME_FORMATS, "duration", "ipv6"}

_CLOCK = r"T(?:\d+H(?:\d+M)?(?:SECONDS)?|\d+M(?:SECONDS)?|SECONDS)".replace(
    "SECONDS", r"\d+(?:[.,]\d+)?S"
)
_ZOD_PATTERNS = {
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$": (  # noqa: E501
        r"^(?:[\w'+-]+\.)*[\w'+-]*[\w+-]@(?:[A-Za-z0-9][A-Za-z0-9-]*\.)+[A-Za-z]{2,}$"
    ),
    r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?(T(?=\d)(\d+H)?(\d+M)?(\d+([.,]\d+)?S)?)?)$": (  # noqa: E501
        rf"^P(?:\d+W|(?:\d+Y(?:\d+M)?(?:\d+D)?|\d+M(?:\d+D)?|\d+D)(?:{_CLOCK})?|{_CLOCK})$"
    ),
    r"^[A-Z]{2}(?!00|01|99)\d{2}[A-Z0-9]{11,30}$": (
        r"^[A-Z]{2}(?:0[2-9]|[1-8]\d|9[0-8])[A-Z0-9]{11,30}$"
    ),
}
"""Its email address, duration and IBAN, each without lookaheads."""
_PYDANTIC_DECIMAL = re.compile(
    re.escape(r"^(?!^[-+.]*$)[+-]?0*(?:")
    + r"(?P<whole>\\d\{0,\d+\})\|\(\?=(?P<digits>[^()]+)\)(?P<fraction>[^()|]+)\)"
)
_COMPLEMENTS = {
    r"\.": r"^(?:[^.]|$)",
    r".*\.\.": r"^\.?(?:[^.]+\.)*[^.]*$",
    r"^[-+.]*$": r"[^-+.]",
    r"\s*$": r"\S",
    "$": r"[\s\S]",
}
"""For the `x` of a leading `(?!x)`, a pattern that asks the same."""
_TOKEN = re.compile(
    r"\\[pPux]\{[\w=]*+\}|\\.|\[\^\]|\[\^?\]?(?:\\.|[^\]\\])*+\]?"
    r"|\{(?:\d++,?\d*+|,\d++)\}|\(\?[=!]|.",
    re.DOTALL,
)
_RUST_TOKENS = {"[^]": r"[\s\S]", "{": r"\{", r"\<": "<", r"\>": ">", r"\Z": "$", r"\0": r"\x00"}


def simplify_string(node: Schema) -> None:
    pattern = node.get("pattern", "")
    # A format is only a hint, but llguidance refuses one that it doesn't know. And zod says "time"
    # beside a pattern that forbids the offset which that format requires.
    is_local_time = node.get("format") == "time" and pattern[:1] + pattern[-1:] == "^$"
    if node.get("format") not in FORMATS or is_local_time:
        node.pop("format", None)
    if pattern:
        node["pattern"], *more = without_lookaheads(pattern)
        if more:
            node["allOf"] = [*node.get("allOf", ()), *({"pattern": one} for one in more)]


def without_lookaheads(pattern: str) -> list[str]:
    """Patterns in Rust's syntax that must all match. A leading lookahead is just one more."""
    if decimal := _PYDANTIC_DECIMAL.fullmatch(pattern):
        # pydantic doesn't anchor the whole numbers, so its pattern lets any text pass.
        number = f"^[+-]?0*(?:{decimal['whole']}$|{decimal['fraction']})"
        return [number, f"^[+-]?0*{decimal['digits']}", r"\d"]
    tokens = [_rust_token(token) for token in _TOKEN.findall(_ZOD_PATTERNS.get(pattern, pattern))]
    whole, conditions = "".join(tokens), []
    depth, start = 0, 1
    for index, token in enumerate(tokens):
        depth += token.startswith("(") - (token == ")")
        if depth == 0 and token == "|":
            return [whole]
        if depth == 0 and token == ")" and tokens[0] == "^" and tokens[start] in ("(?=", "(?!"):
            body = "".join(tokens[start + 1 : index])
            condition = f"^(?:{body})" if tokens[start] == "(?=" else _COMPLEMENTS.get(body)
            if condition is None or tokens[index + 1 : index + 2] in (["?"], ["*"]):
                return [whole]
            conditions.append(condition)
            start = index + 1
    return ["^" + "".join(tokens[start:]), *conditions] if conditions else [whole]


def _rust_token(token: str) -> str:
    """JavaScript and Python take literally what has a meaning in Rust."""
    if token in _RUST_TOKENS or not token.startswith("[") or "[:" in token:
        return _RUST_TOKENS.get(token, token)
    escaped = re.sub(r"(\\.)|([\[&~])", lambda found: found[1] or f"\\{found[2]}", token[1:])
    return f"[{escaped}"
