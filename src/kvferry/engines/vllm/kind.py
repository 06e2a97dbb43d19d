"""Planning and loading the vllm engine."""

import logging
import os
import re
import socket
import subprocess
from dataclasses import replace
from functools import partial
from pathlib import Path

from kvferry.config.files import user_program
from kvferry.engines.plan import DeviceAssignment, Plan
from kvferry.engines.settings import EngineSettings
from kvferry.engines.step_engine import Rank
from kvferry.engines.vllm.command import OFFLINE, DataParallel, check_plan, checked_args
from kvferry.engines.vllm.devices import assign_devices, visible_gpus
from kvferry.engines.vllm.embeddings import VllmEmbeddingEngine
from kvferry.engines.vllm.engine import VllmEngine
from kvferry.models.model import Model, Vocabulary
from kvferry.protocol import block_hashes
from kvferry.protocol.errors import UsageError
from kvferry.rpc.addresses import family_of, join_address, split_address

log = logging.getLogger(__name__)

_INSTALLED_SCRIPT = re.compile(
    r"#!(/\S+/python[\d.]*)\n(?:(?:#.*|import \w+)\n)*from vllm\.entrypoints\.cli\.main import"
)
"""What pip and uv write as bin/vllm."""
_LONGEST_SCRIPT = 1024
_PRINT_VERSION = (
    "import sys; sys.path = [path for path in sys.path if path]; "  # not the working directory
    "from importlib.metadata import version; print(version('vllm'))"
)


def plan(
    model: Model,
    settings: EngineSettings,
    instances: int | None,
    vocabulary: Vocabulary,
    cluster_gpus: int | None = None,
) -> Plan:
    engine_args = checked_args(settings.engine_args)
    program = _find_program(settings.vllm_command)
    version = _version(program)
    gpus = visible_gpus() if cluster_gpus is None else list(map(str, range(cluster_gpus)))
    settings = replace(settings, vllm_command=program, engine_args=engine_args)
    assign = partial(assign_devices, settings, gpus=gpus, has_cpu_build=version.endswith("cpu"))
    plan = Plan.of(model, settings, vocabulary).on_devices(assign, instances)
    check_plan(plan)
    return replace(plan, version=version)


def fingerprint(plan: Plan) -> str:
    """The layout of a block is known only once vLLM runs, and goes into its hash then."""
    model, settings = plan.model, plan.settings
    return block_hashes.fingerprint(
        "vllm",
        plan.version,
        model.weights_digest(),
        model.config,
        settings.dtype,
        settings.block_size,
        settings.engine_args,
        *filter(None, [plan.pooling]),
    )


def load(
    plan: Plan, assignment: DeviceAssignment, rank: Rank | None = None
) -> VllmEngine | VllmEmbeddingEngine:
    if plan.pooling:
        return VllmEmbeddingEngine(plan, assignment)
    return VllmEngine(plan, assignment, _data_parallel(rank) if rank else None)


def _data_parallel(rank: Rank) -> DataParallel:
    """The first rank's vLLM listens for the others."""
    if rank.index == 0:
        with socket.create_server((rank.host, 0), family=family_of(rank.host)) as free:
            rank.share("leader", join_address(rank.host, free.getsockname()[1]).encode())
    return DataParallel(
        rank.index, rank.size, rank.host, *split_address(rank.read("leader").decode())
    )


def _find_program(command: str) -> str:
    if not (program := user_program(command)):
        raise UsageError(
            f"--engine vllm needs vLLM, and there is no program {command}. Install it with "
            "`pip install vllm`, in any environment, and give its "
            "bin/vllm as --vllm-command."
        )
    return str(Path(program).absolute())


def _version_command(program: str) -> list[str]:
    """`vllm --version` first imports all of vLLM, which takes over ten seconds."""
    with Path(program).open(errors="replace") as file:
        script = _INSTALLED_SCRIPT.match(file.read(_LONGEST_SCRIPT))
    return [script[1], "-c", _PRINT_VERSION] if script else [program, "--version"]


def _version(program: str) -> str:
    log.info("Asking %s for its version", program)
    try:
        result = subprocess.run(
            _version_command(program),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            env=os.environ | OFFLINE,
            check=False,
        )
    except OSError as error:
        raise UsageError(f"Can't run --vllm-command {program}: {error.strerror}.") from None
    found = re.search(r"^\d+\.\d+\.\S+$", result.stdout, re.MULTILINE)
    if result.returncode or not found:
        last_line = ["It printed nothing.", *(result.stdout + result.stderr).strip().splitlines()]
        raise UsageError(f"`{program} --version` gave no version of vLLM: {last_line[-1]}")
    return found[0]
