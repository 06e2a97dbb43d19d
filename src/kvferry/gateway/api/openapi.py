"""The OpenAPI document, made from the routes' own declarations."""

import re
from collections.abc import Callable, Sequence
from importlib.metadata import version
from typing import Any

import msgspec

from kvferry.gateway.generation_request import Json
from kvferry.gateway.http.endpoint import Endpoint
from kvferry.gateway.http.errors import AnthropicError, Error, is_anthropic
from kvferry.gateway.settings import GatewaySettings

_JSON = "application/json"
_REFERENCE = "#/components/schemas/{name}"
_PARAMETER = re.compile(r"{(\w+)(?::path)?}")


def document(endpoints: list[Endpoint], settings: GatewaySettings, models: Sequence[str]) -> Json:
    """The document names this server's models, and asks only for the keys that are set."""
    public = [endpoint for endpoint in endpoints if endpoint.summary]
    bodies = [endpoint.body for endpoint in public if endpoint.body]
    replies = [endpoint.reply for endpoint in public if not isinstance(endpoint.reply, str)]
    types = [
        Error,
        AnthropicError,
        *bodies,
        *replies,
        *(one.stream[1] for one in public if one.stream),
    ]
    schemas, components = msgspec.json.schema_components(types, ref_template=_REFERENCE)
    schema_of = dict(zip(types, schemas, strict=True)).__getitem__
    for body in set(bodies):
        schema = components[schema_of(body)["$ref"].rpartition("/")[2]]
        _allow_nulls(schema)
        # A required `model` names one to load, and not one that is served.
        if "model" in schema["properties"] and "model" not in schema["required"]:
            schema["properties"]["model"] = {"enum": [*models, "", None]}
    keys = {"api": settings.requires_key, "admin": bool(settings.admin_key)}
    paths: dict[str, Json] = {}
    for endpoint in public:
        method, path = endpoint.method_and_path.split()
        operation = _operation(endpoint, schema_of)
        if keys.get(endpoint.access):
            operation["security"] = [{endpoint.access: []}]
        paths.setdefault(_PARAMETER.sub(r"{\1}", path), {})[method.lower()] = operation
    bearers = {
        name: {"type": "http", "scheme": "bearer", "description": f"The server's --{name}-key."}
        for name in keys
    }
    return {
        "openapi": "3.1.0",
        "info": {"title": "kvferry", "version": version("kvferry")},
        "paths": paths,
        "components": {"schemas": components, "securitySchemes": bearers},
    }


def _operation(endpoint: Endpoint, schema_of: Callable[[Any], Json]) -> Json:
    def content(shape: Any) -> Json:
        if isinstance(shape, str):
            return {shape: {"schema": {"type": "string"}}}
        return {_JSON: {"schema": schema_of(shape)}}

    error = content(AnthropicError if is_anthropic(endpoint.method_and_path.split()[1]) else Error)
    success = content(endpoint.reply)
    if endpoint.stream:
        media_type, item = endpoint.stream
        success[media_type.decode().partition(";")[0]] = {"x-item-schema": schema_of(item)}
    operation: Json = {
        "operationId": "_".join(
            re.findall(r"\w+", _PARAMETER.sub(r"\1", endpoint.method_and_path))
        ).lower(),
        "summary": endpoint.summary,
        "tags": ["admin" if endpoint.access == "admin" else "inference"],
        "parameters": [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name in _PARAMETER.findall(endpoint.method_and_path)
        ],
        "responses": {
            str(endpoint.status): {"description": "Success.", "content": success},
            "4XX": {"description": "The request is at fault.", "content": error},
            "429": {"description": "The tenant is at a limit. See Retry-After.", "content": error},
            "503": {"description": "Try again after Retry-After.", "content": error},
        },
    }
    if endpoint.body:
        is_required = any(field.required for field in msgspec.structs.fields(endpoint.body))
        operation["requestBody"] = {"required": is_required, "content": content(endpoint.body)}
    return operation


def _allow_nulls(body: Json) -> None:
    """At the top of a body, null is the same as leaving a field out."""
    if "additionalProperties" in body:
        body["additionalProperties"] = {"type": "null"}
    for name, schema in body["properties"].items():
        if name not in body["required"] and {"type": "null"} not in schema.get("anyOf", ()):
            default = {"default": schema.pop("default")} if "default" in schema else {}
            body["properties"][name] = {"anyOf": [schema, {"type": "null"}], **default}
