"""Tells the scheduler what tenants' requests use, and when they end."""

from collections.abc import Iterable
from dataclasses import dataclass

from kvferry.gateway.state.request_state import RequestState
from kvferry.protocol.actions import Action, Send
from kvferry.protocol.messages import SCHEDULER, EarlierUsage, UsageReport
from kvferry.protocol.types import Tenant
from kvferry.protocol.usage import Begun, RecentTokens, Used

_REPORT_S = 0.25


@dataclass(slots=True)
class _Reported:
    tenant: Tenant
    prompt_tokens_left: int
    output_tokens: int
    computed_tokens: int = 0
    keeps_place: bool = False


class UsageReporter:
    def __init__(self) -> None:
        self._open: dict[RequestState, _Reported] = {}
        self._recent: dict[Tenant, RecentTokens] = {}
        self._reported_at = 0.0

    def track(self, state: RequestState, tenant: Tenant, *, has_own_prompt: bool) -> None:
        prompt_tokens = len(state.request.prompt) if has_own_prompt else 0
        self._open[state] = _Reported(tenant, prompt_tokens, len(state.output))

    def on_ended(self, state: RequestState) -> list[Action]:
        """At once, as its client's next request may need its place."""
        if state not in self._open:
            return []
        actions = self._report([state])
        if not self._open[state].keeps_place:
            del self._open[state]
        return actions

    def keep_place(self, state: RequestState, is_kept: bool) -> list[Action]:
        if not (reported := self._open.get(state)):
            return []
        reported.keeps_place = is_kept and reported.tenant.max_concurrent is not None
        return self.on_ended(state) if state.end else []

    def tick(self, now: float) -> list[Action]:
        if now < self._reported_at + _REPORT_S:
            return []
        self._reported_at = now
        self._recent = {tenant: one for tenant, one in self._recent.items() if one.by_age(now)}
        return self._report(state for state in self._open if state.attempts)

    def start_over(self, now: float) -> list[Action]:
        """The scheduler is new, or has forgotten this gateway."""
        begun = [
            Begun(state.request.id, state.request.pool, reported.tenant, state.length)
            for state, reported in self._open.items()
            if state.attempts
        ]
        recent = [(tenant, tokens.by_age(now)) for tenant, tokens in self._recent.items()]
        return [Send(SCHEDULER, EarlierUsage(begun, recent))] if begun or recent else []

    def _report(self, states: Iterable[RequestState]) -> list[Action]:
        changed = [used for state in states if (used := self._take_change(state))]
        return [Send(SCHEDULER, UsageReport(changed))] if changed else []

    def _take_change(self, state: RequestState) -> Used | None:
        reported = self._open[state]
        computed = state.computed_prompt_tokens - reported.computed_tokens
        output = len(state.output) - reported.output_tokens
        is_over = bool(state.end) and not reported.keeps_place
        if not (computed or output or is_over):
            return None
        prompt = reported.prompt_tokens_left if computed or output else 0
        reported.prompt_tokens_left -= prompt
        reported.computed_tokens += computed
        reported.output_tokens += output
        recent = self._recent.setdefault(reported.tenant, RecentTokens())
        recent.add(prompt + output, self._reported_at)
        can_pause = bool(state.current and state.current.delivered) and not state.is_non_migratable
        return Used(state.request.id, prompt, computed, output, can_pause, is_over)
