"""Errors that say whose fault they are."""

from typing import Literal

from msgspec import Struct


class UsageError(Exception):
    """The operator's mistake. The message names the cause and the way out."""


class CommandError(Exception):
    """A command couldn't do its job, through no mistake of the operator's."""


class PeerError(Exception):
    """Another process of the cluster broke the protocol, or doesn't belong to this cluster."""


class Failure(Struct, frozen=True):
    """Why a request ended without its answer."""

    code: Literal[
        "cancelled", "crashes_instances", "queue_full", "queue_timeout", "shutting_down", "too_long"
    ]
    message: str
