"""The tenants file. No error quotes any of its text, since a slip can put a key anywhere."""

import hashlib
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import yaml
from msgspec import Meta

from kvferry.config.bounds import PositiveInt
from kvferry.config.files import read_text
from kvferry.config.mapping import compose, key_name
from kvferry.config.values import Value, closest
from kvferry.protocol.errors import UsageError
from kvferry.protocol.types import Tenant

_SCALARS: dict[str, tuple[Any, str]] = {
    "name": (
        Annotated[str, Meta(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]{0,62}\Z")],
        "up to 63 of a-z, A-Z, 0-9, dot, dash and underscore, starting with a letter or a digit",
    ),
    "key": (Annotated[str, Meta(pattern=r"^[!-~]+\Z")], "printable ASCII, without spaces"),
    "key_sha256": (Annotated[str, Meta(pattern=r"^[0-9A-Fa-f]{64}\Z")], "64 hexadecimal digits"),
    "weight": (Annotated[float, Meta(ge=0.001, le=1e6)], "a number from 0.001 to 1000000"),
    "min_priority": (Annotated[int, Meta(ge=-(2**31), le=0)], "0 or a negative whole number"),
    "max_concurrent": (PositiveInt, "a whole number above 0"),
    "tokens_per_minute": (PositiveInt, "a whole number above 0"),
}
_FIELDS = (*_SCALARS, "models")
_TEXT_TAG = "tag:yaml.org,2002:str"


@dataclass(frozen=True)
class TenantEntry:
    tenant: Tenant
    key_sha256: bytes = field(repr=False)
    models: tuple[str, ...] | None = None
    """The names of the models and adapters that it may use. None allows all."""
    min_priority: int = 0


def read_tenants(path: Path) -> list[TenantEntry]:
    return parse_tenants(path, read_text(path))


def parse_tenants(path: Path, text: str, api_keys: Collection[bytes] = ()) -> list[TenantEntry]:
    """`api_keys` are the digests of --api-key and --admin-key, which no tenant may have too."""
    try:
        return _entries(_list_in(compose(path, text, is_secret=True)), api_keys)
    except _NodeError as error:
        raise UsageError(f"{path}, line {error.line}: {error}") from None


def key_digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()


class _NodeError(Exception):
    def __init__(self, node: yaml.Node | None, message: str) -> None:
        super().__init__(message)
        self.line = _line(node) if node else 1


def _list_in(root: yaml.Node | None) -> list[yaml.Node]:
    node = _fields(root, ("tenants",)).get("tenants") if _is_mapping(root) else None
    if not isinstance(node, yaml.SequenceNode):
        message = "expected `tenants:` with a list under it. For no tenant, write `tenants: []`."
        raise _NodeError(node or root, message)
    return list(node.value)


def _entries(nodes: list[yaml.Node], api_keys: Collection[bytes]) -> list[TenantEntry]:
    entries = []
    names: dict[str, yaml.Node] = {}
    keys: dict[bytes, yaml.Node] = {}
    for node in nodes:
        if not _is_mapping(node):
            raise _NodeError(node, "a tenant looks like `- {name: search, key: KEY}`.")
        fields = _fields(node, _FIELDS)
        entries.append(entry := _entry(node, fields))
        name, key = fields["name"], fields.get("key") or fields["key_sha256"]
        if first := names.get(entry.tenant.name):
            raise _NodeError(name, f"line {_line(first)} has the same name. Each needs its own.")
        if first := keys.get(entry.key_sha256):
            raise _NodeError(key, f"line {_line(first)} has the same key. Each needs its own.")
        if entry.key_sha256 in api_keys:
            raise _NodeError(
                key, "this key is also an --api-key or the --admin-key. Choose another."
            )
        names[entry.tenant.name], keys[entry.key_sha256] = name, key
    for name in names.values():
        if (digest := key_digest(name.value.encode())) in keys or digest in api_keys:
            raise _NodeError(name, "this name is also a key, and metrics would show it.")
    return entries


def _entry(node: yaml.Node, fields: dict[str, yaml.Node]) -> TenantEntry:
    if "name" not in fields:
        raise _NodeError(node, "this tenant has no name. Only its first line starts with `-`.")
    if ("key" in fields) == ("key_sha256" in fields):
        raise _NodeError(node, "a tenant needs exactly one of key and key_sha256.")
    values = {name: _scalar(name, one) for name, one in fields.items() if name in _SCALARS}
    if "key" in values:
        _check_key(fields["key"])
        digest = key_digest(values.pop("key").encode())
    elif (digest := bytes.fromhex(values.pop("key_sha256"))) in map(key_digest, (b"", b"\n")):
        raise _NodeError(fields["key_sha256"], "key_sha256 is the hash of an empty key.")
    models = _models(fields["models"]) if "models" in fields else None
    min_priority = values.pop("min_priority", 0)
    return TenantEntry(Tenant(**values), digest, models, min_priority)


def _fields(mapping: Any, known: Collection[str]) -> dict[str, yaml.Node]:
    """A `null` is as good as no field, but an empty value is a mistake."""
    fields: dict[str, yaml.Node] = {}
    for key, value in mapping.value:
        if (name := key_name(key)) not in known:
            near = closest(name, known)
            hint = f"Did you mean {near}?" if near else f"Here there can be {', '.join(known)}."
            raise _NodeError(key, f"a field is unknown, or lacks the space after its colon. {hint}")
        if name in fields:
            raise _NodeError(key, f"{name} is given twice. Each tenant starts with `-`.")
        fields[name] = value
    return {name: one for name, one in fields.items() if not _is_null(one)}


def _scalar(name: str, node: yaml.Node) -> Any:
    type_, expected = _SCALARS[name]
    try:
        if isinstance(node, yaml.ScalarNode):
            return Value(node.value, name).parse(type_)
    except UsageError:
        pass  # Its message quotes the value.
    raise _NodeError(node, f"{name} must be {expected}.")


def _check_key(node: Any) -> None:
    """Helm, or any tool that rewrites the file, would turn the key 0123 into 83."""
    resolver: Any = yaml.resolver.Resolver()
    if not node.style and resolver.resolve(type(node), node.value, (True, False)) != _TEXT_TAG:
        raise _NodeError(node, "YAML reads this key as a number or the like. Put it in quotes.")
    if node.value.startswith("$"):
        raise _NodeError(node, "a key can't start with $, as variables aren't expanded here.")


def _models(node: yaml.Node) -> tuple[str, ...]:
    items = node.value if isinstance(node, yaml.SequenceNode) else []
    if not items or not all(isinstance(one, yaml.ScalarNode) and one.value for one in items):
        message = "models must be a list of names, such as [large]. To allow all, leave it out."
        raise _NodeError(node, message)
    return tuple(one.value for one in items)


def _is_mapping(node: yaml.Node | None) -> bool:
    return isinstance(node, yaml.MappingNode)


def _is_null(node: yaml.Node) -> bool:
    return isinstance(node, yaml.ScalarNode) and not node.style and node.value in ("null", "~")


def _line(node: yaml.Node) -> int:
    return int(node.start_mark.line) + 1
