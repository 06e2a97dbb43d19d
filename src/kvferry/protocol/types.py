"""The values that messages are made of, and that engines and decisions share."""

from bisect import bisect_right
from enum import IntEnum, StrEnum
from typing import Literal, get_args

from msgspec import Struct

from kvferry.protocol.block_hashes import BlockHash, blocks_for
from kvferry.protocol.cache_groups import GENERATION_PROMPT_TOKENS, CacheGroup

FinishReason = Literal["stop", "length"]
RoleName = Literal["instance", "gateway", "scheduler"]
PdRole = Literal["mixed", "prefill", "decode"]
Tier = Literal["device", "host", "peer", "store"]
"""Where KV was found."""

OptionalField = Literal[
    "min_p",
    "min_tokens",
    "ignore_eos",
    "presence_penalty",
    "frequency_penalty",
    "logit_bias",
    "logprobs",
    "grammar",
]
Ability = Literal["kv", "token_ids", "same_draws", "resumes", "cache_salt", OptionalField]
"""Its blocks move; it takes and gives token ids, not text; a request that it continues is sampled
with the same random numbers; it can take up a grammar or a presence penalty halfway; it keeps
salts apart; and it honours that field of `SamplingParams`."""

EVERY_ABILITY = frozenset[Ability](get_args(Ability))


class Reason(StrEnum):
    """Why an attempt was started."""

    DISPATCH = "dispatch"
    BALANCE = "balance"
    PREEMPT = "preempt"
    HANDOFF = "handoff"
    DRAIN = "drain"
    FAILOVER = "failover"
    CRASH = "crash"
    MANUAL = "manual"
    SLOW = "slow"


class Phase(StrEnum):
    """Where an attempt stands on its instance."""

    ARRIVING = "arriving"
    """It is admitted, and its blocks are being fetched or its grammar compiled."""
    WAITING = "waiting"
    """It has no blocks yet."""
    PREEMPTED = "preempted"
    """It lost its blocks, and waits to get them back. Its KV may be in host memory."""
    RUNNING = "running"
    STOPPED = "stopped"
    """Its blocks are held for the next attempt to read."""


class Presence(IntEnum):
    """How an instance has the block with some hash."""

    EVICTED = 0
    HOST = 1
    """Only in host memory."""
    CACHED = 2
    HELD = 3


class MessagePart(Struct, frozen=True, array_like=True, gc=False):
    """A part of a message."""


class JsonBranch(MessagePart, frozen=True):
    """JSON between markup: an answer, or the arguments of a call to the tool `name`."""

    schema: str
    opener: str = ""
    closer: str = ""
    name: str | None = None


class JsonForm(MessagePart, frozen=True):
    """A grammar, for an engine that takes only JSON Schema: any reasoning, and then one branch."""

    branches: tuple[JsonBranch, ...]
    is_streamed: bool
    call_starts: tuple[str, ...] = ()
    """The ways in which a model begins a call. The first is the markup before a tool's name."""
    reasoning_opener: str = ""
    reasoning_closer: str = ""
    """Without an opener, it means that the prompt ends inside the reasoning."""


class SamplingParams(MessagePart, frozen=True):
    """With the tokens so far, this decides the next token: sampling has no other state."""

    max_tokens: int
    seed: int = 0
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    min_tokens: int = 0
    stop_token_ids: frozenset[int] = frozenset()
    ignore_eos: bool = False
    """`stop_token_ids` already allows for it. It is for engines that stop of their own accord."""
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    logprobs: int | None = None
    """If log-probabilities are wanted, for how many of the likeliest tokens besides."""
    grammar: str | None = None
    """What the output must match, in llguidance's Lark."""
    grammar_is_optional: bool = False
    """An engine that lacks grammars runs the request without. The gateway checks its calls."""
    json_form: JsonForm | None = None
    markers: frozenset[int] = frozenset()
    """The tokens that the gateway's parser has to see, if the model writes them."""

    @property
    def effective_min_tokens(self) -> int:
        """A grammar decides by itself where the output may end."""
        return 0 if self.grammar else self.min_tokens

    def needs(self) -> set[Ability]:
        fields = (f for f in _OPTIONAL_FIELDS if f != "grammar" or not self.grammar_is_optional)
        return {f for f in fields if getattr(self, f) != getattr(_PLAIN, f)}


_OPTIONAL_FIELDS: tuple[OptionalField, ...] = get_args(OptionalField)
_PLAIN = SamplingParams(max_tokens=1)
_NAMES_IN_THE_API = {
    "grammar": "response_format, or a tool_choice that forces a call",
    "cache_salt": "cache_salt, which each API key also is (see --upstream-shares-cache)",
}


def api_field_names(abilities: set[Ability]) -> str:
    return " or ".join(sorted(_NAMES_IN_THE_API.get(name, name) for name in abilities))


class Logprobs(MessagePart, frozen=True):
    """Of one token, and of the likeliest at its position, best first."""

    chosen: float
    top: list[tuple[int, float]]


class Capacity(MessagePart, frozen=True):
    blocks: int
    block_size: int
    block_bytes: int
    max_sequences: int
    max_step_tokens: int
    max_length: int | None = None
    """The engine's own limit on a sequence, where the plan couldn't know it."""
    abilities: frozenset[Ability] = EVERY_ABILITY
    host_blocks: int = 0
    watermark: int = 0
    """Blocks that an admission must leave free."""
    lookahead_tokens: int = 0
    layout: str = ""
    """Of a block, where only the running engine knows it. It then goes into the hashes."""
    groups: tuple[CacheGroup, ...] = ()
    """Those besides full attention, for a hybrid model."""
    recompute_reason: str = ""
    """Why an engine whose KV should move recomputes it instead, as a clause."""
    hides_groups: bool = False
    """The model is hybrid, but the engine manages its groups by itself, so `groups` is empty."""
    max_loras: int = 1
    """How many adapters may be loaded at once, where the instance decides which."""

    @property
    def moves_blocks(self) -> bool:
        return "kv" in self.abilities

    @property
    def longest(self) -> int:
        """The most tokens that one sequence can have."""
        tokens = self.blocks * self.block_size
        if self.groups:
            tokens = bisect_right(range(1, tokens + 1), self.blocks, key=self.blocks_for)
        return min(tokens, self.max_length or tokens)

    def kept_prompt(self, prompt_tokens: int) -> int:
        """How much of a prompt a hybrid model keeps entries for. Any other model keeps none."""
        if not (self.groups or self.hides_groups):
            return 0
        return max(0, prompt_tokens - (1 if self.hides_groups else GENERATION_PROMPT_TOKENS))

    def blocks_for(self, tokens: int) -> int:
        """The most blocks that a sequence of this length holds."""
        blocks = blocks_for(tokens, self.block_size)
        return blocks + self.group_blocks(tokens, tokens) if self.groups else blocks

    def group_blocks(self, tokens: int, uncomputed: int) -> int:
        """How many of them are for `groups`. It takes more to prefill than to decode."""
        step_tokens, size = min(uncomputed, self.max_step_tokens), self.block_size
        return sum(g.width * g.most_entries(tokens, step_tokens, size) for g in self.groups)


class Unit(MessagePart, frozen=True):
    """Instances that start and stop together. A restart gives the unit a new id."""

    id: str = ""
    size: int = 1
    pd_role: PdRole = "mixed"


class Pool(MessagePart, frozen=True):
    """The instances that serve one version of a model. A request never leaves its pool."""

    model: str = ""
    """The first of its served names."""
    fingerprint: str = ""


class LoraAdapter(MessagePart, frozen=True):
    name: str
    model: str
    """The served name of its base model."""
    path: str
    digest: str
    """Of its config and its weights. It goes into the root of the block hashes."""


class Tenant(MessagePart, frozen=True):
    """What the scheduler is told of a tenant. Its key stays at the gateways."""

    name: str
    weight: float = 1.0
    max_concurrent: int | None = None
    tokens_per_minute: int | None = None


class InstanceInfo(MessagePart, frozen=True):
    capacity: Capacity
    block_address: str
    unit: Unit = Unit()
    pool: Pool = Pool()


class ProcessInfo(MessagePart, frozen=True):
    role: RoleName
    node: str
    pid: int
    engine: str = ""
    devices: tuple[str, ...] = ()
    upstream: str | None = None
    members: tuple[str, ...] = ()
    """The ids of its unit by rank, once that has been formed."""
    pd_role: PdRole = "mixed"
    model: str = ""
    aliases: tuple[str, ...] = ()
    """The model's other served names."""
    adapters: tuple[LoraAdapter, ...] = ()
    """Those of its --lora-modules."""
    started_at: float = 0.0
    """On its own clock. Where instances of a model differ, the newest has the last word."""
    is_embedding: bool = False


class Context(MessagePart, frozen=True):
    """The tokens that an attempt starts from, and where their blocks may be read."""

    request: str
    attempt: int
    root: BlockHash
    tokens: list[int]
    priority: int
    source: str | None
    """The addresses at which the instance that last held them serves blocks."""
    adapter: LoraAdapter | None = None
    tenant: str = ""


class Delta(MessagePart, frozen=True):
    """One attempt's share of a step. `index` counts output tokens before these.

    There may be none, if the engine finished without saying on which token.
    """

    request: str
    attempt: int
    index: int
    tokens: list[int]
    finish: FinishReason | None
    logprobs: list[Logprobs] | None = None
    step_s: float = 0.0
    """Since the attempt's last token, or since it started."""
    since_run_s: float = 0.0
    embedding: bytes = b""
    """From an embedding model, in place of tokens: little-endian float32, with the `finish`."""


class IdlePrefix(MessagePart, frozen=True):
    """The KV that a request left in an instance's cache, for its conversation's next turn."""

    checkpoint: BlockHash
    """The last prefix checkpoint that the next turn is sure to share."""
    prompt_tokens: int
    tokens: int
    own_tokens: int
    """Those that no other idle prefix there shares."""
    idle_s: float


class PrefixTokens(MessagePart, frozen=True):
    """What another instance needs in order to fetch an idle prefix."""

    root: BlockHash
    tokens: bytes
    """Packed, as the scheduler only passes them on."""
    prompt_tokens: int
    idle_s: float
    adapter: LoraAdapter | None = None


class Resident(MessagePart, frozen=True):
    """An attempt as the scheduler sees it: sizes, never tokens."""

    request: str
    attempt: int
    gateway: str
    phase: Phase
    tokens: int
    uncomputed_tokens: int
    priority: int
    age_s: float
    alone: bool
    is_handoff: bool = False
    tenant: str = ""
