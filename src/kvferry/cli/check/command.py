"""`kvferry check`: its settings, its server, the order of its checks, and its table."""

import logging
import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, replace

from kvferry.cli.api_client import FAILURES, ApiClient, HttpStatusError, describe
from kvferry.cli.check import verdicts
from kvferry.cli.check.trials import EndedEarlyError, OtherNodeError, Trials
from kvferry.cli.check.verdicts import CheckedMove, Evidence, Tolerance, Verdict
from kvferry.cli.commands import Commands
from kvferry.cli.config.options import add_with_settings
from kvferry.cli.serve import make_server, run_server
from kvferry.cli.tables import console, table
from kvferry.config.bounds import PositiveInt
from kvferry.engines.plan import Plan
from kvferry.gateway.response_store.settings import ResponseStoreSettings
from kvferry.gateway.settings import GatewaySettings
from kvferry.launcher.launcher import Launcher
from kvferry.launcher.settings import ServeSettings
from kvferry.models.settings import NameSettings
from kvferry.protocol.admin import InstanceStatus
from kvferry.protocol.errors import CallError, CommandError, UsageError
from kvferry.scheduler.settings import PolicySettings, SizeSettings

log = logging.getLogger(__name__)

_MOVES = 3
_GPU_PROMPT_TOKENS, _CPU_PROMPT_TOKENS = 4096, 512
_LEAST_BLOCKS = 4
"""Of a prompt, so that a move that recomputes two can be told from one that copies nothing."""


@dataclass(frozen=True)
class TrialSettings:
    prompt_tokens: PositiveInt | None = None
    """The length of each request's prompt. By default 4096 on a GPU and 512 on a CPU, within half
    of the context."""


@dataclass(frozen=True)
class CheckSettings(ServeSettings):
    check: TrialSettings


def register(commands: Commands) -> None:
    parser = add_with_settings(commands, "check", check, CheckSettings, beside=ServeSettings)
    parser.usage = "kvferry check MODEL [flags of serve] [-- flags of the engine]"


def check(settings: CheckSettings) -> None:
    """Prove on this hardware that answers, moves, resumes and prefix reuse are right."""
    server, rows = make_server(_two_private_units(settings)), dict[str, Verdict]()

    async def when_ready() -> None:
        async with ApiClient(server.url) as client:
            listed = (await client.call("/admin/instances"))["instances"]
            instances = [one for one in listed if one["state"] == "ready"]
            context = (await client.call("/v1/models"))["data"][0]["max_model_len"]
            checks = _Checks(client, server.supervisor, instances, context, settings.check)
            rows.update(await checks.run())
        server.stop()

    run_server(server, when_ready)
    if not rows:
        raise KeyboardInterrupt  # A signal stopped the server.
    shown = table(("check", "result", "details"), ((name, *row) for name, row in rows.items()))
    for column in shown.columns:
        column.justify = "left"
    console.print("", shown, "", sep="\n")
    if settings.engine.engine == "sim":
        console.print("The sim engine makes its tokens up, so this says nothing about the model.")
    if failed := [name for name, row in rows.items() if row.result == "FAILED"]:
        raise CommandError(f"These checks failed: {', '.join(failed)}.")
    skipped = sum(row.result == "skipped" for row in rows.values())
    console.print(f"{len(rows) - skipped} passed, {skipped} skipped, none failed.", style="bold")


def _two_private_units(settings: ServeSettings) -> ServeSettings:
    """So it can take the config of a server that is running, and leave its port and files alone."""
    unit_size, is_remote = settings.size.unit_size, settings.engine.engine == "remote"
    return replace(
        settings,
        names=NameSettings(),
        server=GatewaySettings(port=0),
        cluster=replace(
            settings.cluster, instances=None if is_remote else 2 * unit_size, gateways=1
        ),
        size=SizeSettings(unit_size),
        engine=settings.engine.slow_enough_to_watch(),
        policy=PolicySettings(),
        scheduling=replace(settings.scheduling, disaggregate="off"),
        responses=ResponseStoreSettings(),
        logging=replace(settings.logging, records=None, log_dir=None),
    )


class _Checks:
    def __init__(
        self,
        client: ApiClient,
        supervisor: Launcher,
        instances: list[InstanceStatus],
        context: int,
        settings: TrialSettings,
    ) -> None:
        plan = supervisor.deployment(None).planned.plan
        if plan.pooling:
            raise UsageError(
                f"{plan.model.name} is an embedding model. Only generation is checked."
            )
        if len(instances) < 2:
            raise UsageError("A move needs two upstreams that answer. Give another --upstream.")
        abilities = set.intersection(*(set(one["abilities"]) for one in instances))
        self._moves_blocks = "kv" in abilities
        self._recompute_reason = next(filter(None, (i["recompute_reason"] for i in instances)), "")
        self._block_size = instances[0]["block_size"]
        self._prompt_tokens = _prompt_tokens(settings, plan, self._block_size, context)
        self._trials = Trials(client, supervisor, abilities, self._prompt_tokens, context)
        self._tolerance = Tolerance.of(_evidence(abilities), is_float32=_is_float32(plan))
        self._moves: list[CheckedMove] = []

    async def run(self) -> dict[str, Verdict]:
        """The kill comes last, so that nothing waits for a restart."""
        checks = {
            "answers": self._answers,
            "move": self._move,
            "copied blocks": self._blocks,
            "prefix reuse": self._prefix,
            "resume after a kill": self._resume,
        }
        return {name: await _verdict_of(name, check) for name, check in checks.items()}

    async def _answers(self) -> Verdict:
        pairs, strict = await self._trials.undisturbed(), self._tolerance
        self._tolerance = strict.given_noise(pairs)
        return strict.for_noise().judge(pairs)

    async def _move(self) -> Verdict:
        for _ in range(2 * _MOVES):
            with suppress(EndedEarlyError):  # A small model may be faster than a move.
                self._moves.append(await self._trials.move())
            if len(self._moves) == _MOVES:
                break
        if not self._moves:
            raise EndedEarlyError
        return verdicts.judge_moves(self._moves, self._tolerance)

    async def _blocks(self) -> Verdict:
        if self._recompute_reason:
            return Verdict("FAILED", f"moves are recomputed, as {self._recompute_reason}")
        if not self._moves_blocks:
            return Verdict("skipped", "this engine copies no KV, and recomputes instead")
        if not self._moves:
            return Verdict("skipped", "no request moved")
        return verdicts.judge_blocks(self._moves, self._block_size)

    async def _prefix(self) -> Verdict:
        reuse, sent = await self._trials.reuse_prefix(), self._prompt_tokens
        return verdicts.judge_prefix(reuse, sent, self._tolerance, must=self._moves_blocks)

    async def _resume(self) -> Verdict:
        return verdicts.judge_resume(await self._trials.kill(), self._tolerance)


async def _verdict_of(name: str, check: Callable[[], Awaitable[Verdict]]) -> Verdict:
    log.info("Checking: %s", name)
    try:
        return await check()
    except OtherNodeError as error:
        return Verdict("skipped", str(error))
    except (CommandError, CallError, *FAILURES) as error:
        said = error.message if isinstance(error, HttpStatusError) else None
        return Verdict("FAILED", said or describe(error))


def _prompt_tokens(settings: TrialSettings, plan: Plan, block_size: int, context: int) -> int:
    least, most = _LEAST_BLOCKS * block_size, context // 2
    if least > most:
        raise UsageError(
            f"The check needs a context of {2 * least} tokens, and this server's is {context}. "
            "Raise --max-model-len or --kv-blocks."
        )
    if given := settings.prompt_tokens:
        if not least <= given <= most:
            raise UsageError(
                f"--prompt-tokens is {given}, and must be from {least} to {most} here."
            )
        return given
    usual = _GPU_PROMPT_TOKENS if plan.assignments[0].gpus else _CPU_PROMPT_TOKENS
    return min(max(usual, least), most)


def _evidence(abilities: set[str]) -> Evidence:
    """An upstream that takes text may tokenize an answer anew, and so see another context."""
    if abilities >= {"logprobs", "token_ids"}:
        return "logprobs"
    return "tokens" if "same_draws" in abilities else "none"


def _is_float32(plan: Plan) -> bool:
    settings = plan.settings
    if not plan.has_weights or re.search("kv.cache.dtype|quant", " ".join(settings.engine_args)):
        return False
    is_on_cpu = not plan.assignments[0].gpus
    return settings.dtype == "float32" or (settings.dtype == "auto" and is_on_cpu)
