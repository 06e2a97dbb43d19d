"""Joining a Ray cluster, or starting one that keeps to this machine."""

import logging
import os
import secrets
import site
import socket
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from kvferry.protocol.errors import UsageError, blaming_input
from kvferry.rpc.addresses import split_address

log = logging.getLogger(__name__)

_CONNECT_S = 5.0


@contextmanager
def ray_cluster(address: str | None) -> Iterator[None]:
    """Our actors and placement groups belong to our job, and so end with it however it ends."""
    if not address:
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # On any system, this means loopback.
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        os.environ.setdefault("RAY_AUTH_MODE", "token")
        os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    import ray  # It reads those as it loads.

    stack = ExitStack()
    options = {"logging_level": logging.ERROR, "log_to_driver": False}
    if address:
        log.info("Joining the Ray cluster at %s", address)
        _check_answers(address)
        with blaming_input(
            f"Can't join the Ray cluster at {address}. Run kvferry on one of its nodes, with the "
            "same versions of Ray and Python, and the cluster's token if it has one."
        ):
            ray.init(address, **options)  # type: ignore[arg-type]
    else:
        log.info("Starting Ray on this machine")
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="kvferry-"))
        with _as_quiet_home(Path(folder)) as home, blaming_input("Can't start Ray."):
            ray.init(
                "local",
                include_dashboard=False,
                resources={"TPU": 0},  # or it asks a cloud's metadata service about them
                runtime_env={"env_vars": {"HOME": home}},
                **options,  # type: ignore[arg-type]
            )
    with stack:
        stack.callback(ray.shutdown)
        yield


def _check_answers(address: str) -> None:
    """Ray itself would try for minutes."""
    if address == "auto":
        return
    try:
        if "://" in address:
            raise ValueError(address)
        socket.create_connection(split_address(address), _CONNECT_S).close()
    except (ValueError, OverflowError):
        raise UsageError(f"--ray-address must be HOST:PORT or auto; not {address!r}.") from None
    except OSError as error:
        raise UsageError(
            f"No Ray cluster answers at {address}: {error.strerror or error}. Start one with "
            "`ray start --head`, or leave --ray-address out."
        ) from None


@contextmanager
def _as_quiet_home(home: Path) -> Iterator[str]:
    """Without this file in its home, Ray probes clouds' metadata services. Gives the real home."""
    real = str(Path.home())
    os.environ.setdefault("PYTHONUSERBASE", site.getuserbase())
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    os.environ["HOME"] = str(home)
    try:
        yield real
    finally:
        os.environ["HOME"] = real
