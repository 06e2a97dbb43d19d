"""`kvferry scheduler`, `gateway` and `instance`. Each imports only its own role."""

from kvferry.cli.commands import Commands
from kvferry.cli.config.options import add_with_settings
from kvferry.launcher.standalone.settings import (
    AnyRoleSettings,
    GatewayRoleSettings,
    InstanceRoleSettings,
    SchedulerRoleSettings,
)

_SECRET = "--cluster-secret-file FILE [flags]"


def register(commands: Commands) -> None:
    shared = AnyRoleSettings
    parser = add_with_settings(
        commands, "scheduler", scheduler, SchedulerRoleSettings, beside=shared
    )
    parser.usage = f"kvferry scheduler --listen HOST:PORT {_SECRET}"
    parser = add_with_settings(commands, "gateway", gateway, GatewayRoleSettings, beside=shared)
    parser.usage = f"kvferry gateway [MODEL...] --scheduler HOST:PORT {_SECRET}"
    parser = add_with_settings(commands, "instance", instance, InstanceRoleSettings, beside=shared)
    parser.usage = (
        f"kvferry instance MODEL --scheduler HOST:PORT {_SECRET} [-- flags of the engine]"
    )


def scheduler(settings: SchedulerRoleSettings) -> None:
    """Run one scheduler, with which gateways and instances register."""
    from kvferry.launcher.standalone.scheduler import run_scheduler_alone

    run_scheduler_alone(settings)


def gateway(settings: GatewayRoleSettings) -> None:
    """Run one gateway, for the models that the instances register."""
    from kvferry.launcher.standalone.gateway import run_gateway_alone

    run_gateway_alone(settings)


def instance(settings: InstanceRoleSettings) -> None:
    """Run one instance of a model, and register it with the schedulers."""
    from kvferry.launcher.standalone.instance import run_instance_alone

    run_instance_alone(settings)
