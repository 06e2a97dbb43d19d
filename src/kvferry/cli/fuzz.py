"""`kvferry fuzz`."""

from dataclasses import dataclass
from functools import partial

from kvferry.cli import results
from kvferry.cli.commands import Commands
from kvferry.cli.config.options import add_with_settings
from kvferry.config.bounds import NonNegativeInt, PositiveInt, Text
from kvferry.protocol.errors import CommandError
from kvferry.scheduler.policies.registry import make_policy
from kvferry.scheduler.settings import SchedulerSettings
from kvferry.simulator.fuzz import check_seed
from kvferry.simulator.parallel import cores_for, workers


@dataclass(frozen=True)
class SeedSettings:
    seeds: PositiveInt = 1000
    """How many seeds to run, from 0 up."""

    seed: NonNegativeInt | None = None
    """Replay this one seed, and print what happens in it."""

    policy: Text | None = None
    """Test this policy, which may be your own. By default each seed picks a built-in one."""


@dataclass(frozen=True)
class FuzzSettings:
    seeds: SeedSettings


def register(commands: Commands) -> None:
    add_with_settings(commands, "fuzz", fuzz, FuzzSettings)


def fuzz(given: FuzzSettings) -> None:
    """Run small clusters through random faults in virtual time, and check the invariants."""
    settings = given.seeds
    if settings.policy:
        make_policy(settings.policy, SchedulerSettings())
    if settings.seed is not None:
        if problem := check_seed(settings.seed, settings.policy, print):
            raise CommandError(f"Seed {settings.seed} fails: {problem}")
        print(f"Seed {settings.seed} passes.")
        return
    check = partial(check_seed, policy=settings.policy)
    with (
        results.progress("Seeds", settings.seeds) as advance,
        workers(cores_for(settings.seeds)) as pool,
    ):
        for seed, problem in enumerate(pool.map(check, range(settings.seeds), chunksize=10)):
            if problem:
                policy = f" --policy {settings.policy}" if settings.policy else ""
                again = f"kvferry fuzz --seed {seed}{policy}"
                raise CommandError(f"Seed {seed} fails: {problem}\nTo replay it: {again}")
            advance(seed + 1)
    print(f"{settings.seeds} seeds pass.")
