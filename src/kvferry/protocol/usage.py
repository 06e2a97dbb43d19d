"""What tenants use. Gateways count it, and the scheduler adds it up."""

from collections import Counter

from kvferry.protocol.types import MessagePart, Pool, Tenant

MINUTE_S = 60.0

TokensByAge = list[tuple[float, int]]
"""How many seconds ago, and how many tokens."""


class Begun(MessagePart, frozen=True):
    """A request that some scheduler has placed."""

    request: str
    pool: Pool
    tenant: Tenant
    tokens: int


class Used(MessagePart, frozen=True):
    """The tokens of one request since its last report."""

    request: str
    prompt_tokens: int
    """As its reply's `usage` counts them. They are reported once it has started."""
    computed_tokens: int
    """Those of the prompt that no cache had. Computing them again is not the tenant's doing."""
    output_tokens: int
    can_pause: bool
    """Its current attempt has delivered a token, and another could go on from there."""
    is_over: bool


class RecentTokens:
    """The tokens of the last minute, by the second."""

    def __init__(self) -> None:
        self._by_second = Counter[int]()

    def add(self, tokens: int, time: float) -> None:
        if tokens:
            self._by_second[int(time)] += tokens

    def by_age(self, now: float) -> TokensByAge:
        """Older ones are forgotten only here."""
        for second in [second for second in self._by_second if now - second > MINUTE_S]:
            del self._by_second[second]
        return [(now - second, tokens) for second, tokens in self._by_second.items()]
