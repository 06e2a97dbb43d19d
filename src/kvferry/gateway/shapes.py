"""The JSON of replies, for the OpenAPI document. The tests hold real replies to it."""

from typing import Annotated, Any, Literal, NotRequired, TypedDict

from msgspec import Meta

from kvferry.protocol.terms import Reason, Side


class ErrorDetail(TypedDict):
    message: str
    type: Literal["invalid_request_error", "server_error"]
    param: str | None
    code: str | None


class Error(TypedDict):
    error: ErrorDetail


class Status(TypedDict):
    status: str


class Model(TypedDict):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    max_model_len: int


class Models(TypedDict):
    object: Literal["list"]
    data: list[Model]


class PromptDetails(TypedDict):
    cached_tokens: int


class Usage(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptDetails


class _Choice(TypedDict):
    index: int
    logprobs: dict[str, Any] | None
    finish_reason: Literal["stop", "length", "tool_calls"] | None
    token_ids: NotRequired[list[int]]


class _Completion(TypedDict):
    id: str
    created: int
    model: str
    usage: NotRequired[Usage | None]


class TextChoice(_Choice):
    text: str


class TextCompletion(_Completion):
    object: Literal["text_completion"]
    choices: list[TextChoice]


class Message(TypedDict, total=False):
    role: Literal["assistant"]
    content: str | None
    reasoning: str
    reasoning_content: str
    tool_calls: list[dict[str, Any]]


class ChatChoice(_Choice):
    message: Message


class ChatCompletion(_Completion):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]


class ChunkChoice(_Choice):
    delta: Message


class ChatChunk(_Completion):
    object: Literal["chat.completion.chunk"]
    choices: list[ChunkChoice]


class Generated(TypedDict):
    text: list[str]


class Benchmarked(TypedDict):
    request_id: str
    generated_text: str
    num_output_tokens_cf: int
    per_token_latency: list[Annotated[list[float], Meta(min_length=2, max_length=2)]]


class Process(TypedDict):
    id: str
    state: Literal["starting", "ready", "draining", "broken", "down"]
    node: str | None
    pid: int | None
    waits_for: str | None


class GatewayProcess(Process):
    url: str | None


class Instance(Process):
    unit: str
    role: Side
    engine: str
    devices: list[str]
    upstream: str | None
    abilities: list[str]
    running: int
    waiting: int
    block_size: int
    blocks_total: int
    blocks_held: int
    blocks_cached: int
    blocks_swapped: int


class Cordon(TypedDict):
    node: str
    device: str | None


class Cordons(TypedDict):
    cordons: list[Cordon]
    drained: NotRequired[list[str]]


class Cluster(TypedDict):
    policy: str
    queued: int
    instances: list[Instance]
    gateways: list[GatewayProcess]
    scheduler: Process
    cordons: list[Cordon]


class Attempt(TypedDict):
    instance: str
    reason: Reason
    first_index: int
    reused_tokens: int
    computed_tokens: int
    fetched_bytes: int
    backend: str | None
    pause_ms: float | None
    began_ms: float
    ended_ms: float


class Request(TypedDict):
    id: str
    state: Literal["queued", "running", "finished", "cancelled", "failed"]
    gateway: str
    instance: str | None
    prompt_tokens: int
    output_tokens: int
    age_ms: float
    preemptions: int
    swaps: int
    error: str | None
    attempts: list[Attempt]
    hops_ms: dict[str, float]
    hops: NotRequired[dict[str, dict[str, float]]]


class Requests(TypedDict):
    requests: list[Request]


class Drained(TypedDict):
    id: str
    restart: bool


class Scaled(TypedDict):
    instances: int
    starting: list[str]
    draining: list[str]


class Restarted(TypedDict):
    replaced: list[str]


class Event(TypedDict):
    time: str
    kind: str
    instance: str
    reason: str
    replaces: NotRequired[str]
    exit_code: NotRequired[int | None]
    last_lines: NotRequired[list[str]]


class Events(TypedDict):
    events: list[Event]
