"""`kvferry scheduler`, `gateway` and `instance`. Each imports only its own role."""

import argparse
import os
from dataclasses import replace

from kvferry.cli.commands import Commands, add_command
from kvferry.cli.config.options import add_flags, add_with_settings, load, load_each
from kvferry.launcher.standalone.settings import (
    AnyRoleSettings,
    GatewayRoleSettings,
    InstanceRoleSettings,
    SchedulerRoleSettings,
)

_SECRET = "--cluster-secret-file FILE [flags]"


def register(commands: Commands) -> None:
    shared = AnyRoleSettings
    add_flags(parser := add_command(commands, "scheduler", scheduler), SchedulerRoleSettings)
    parser.usage = f"kvferry scheduler --listen HOST:PORT {_SECRET}"
    parser = add_with_settings(commands, "gateway", gateway, GatewayRoleSettings, beside=shared)
    parser.usage = f"kvferry gateway [MODEL...] --scheduler HOST:PORT {_SECRET}"
    parser = add_with_settings(commands, "instance", instance, InstanceRoleSettings, beside=shared)
    parser.usage = (
        f"kvferry instance MODEL --scheduler HOST:PORT {_SECRET} [-- flags of the engine]"
    )


def scheduler(args: argparse.Namespace) -> None:
    """Run one scheduler, with which gateways and instances register."""
    from kvferry.launcher.standalone.advice import check_size
    from kvferry.launcher.standalone.scheduler import run_scheduler_alone

    def check(entry: SchedulerRoleSettings) -> None:
        """It may be an embedding model, which is never disaggregated."""
        check_size(entry.size, replace(entry.scheduling, disaggregate="off"))

    given = SchedulerRoleSettings, args, os.environ
    each = load_each(*given, beside=AnyRoleSettings, check=check)
    sizes = {name: entry.size for name, entry in each.items()}
    run_scheduler_alone(load(*given, beside=AnyRoleSettings), sizes)


def gateway(settings: GatewayRoleSettings) -> None:
    """Run one gateway, for the models that the instances register."""
    from kvferry.launcher.standalone.gateway import run_gateway_alone

    run_gateway_alone(settings)


def instance(settings: InstanceRoleSettings) -> None:
    """Run one instance of a model, and register it with the schedulers."""
    from kvferry.launcher.standalone.instance import run_instance_alone

    run_instance_alone(settings)
