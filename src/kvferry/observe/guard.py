"""Keeps an observer's exceptions to itself."""

import logging
from collections.abc import Iterable

from kvferry.observe.observer import Observer
from kvferry.protocol.events import Event

log = logging.getLogger(__name__)


class Guarded:
    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._failures = 0

    def take(self, events: Iterable[Event]) -> None:
        observe = self._observer.observe
        for event in events:
            try:
                observe(event)
            except Exception:
                self._failures += 1
                if self._failures.bit_count() == 1:  # ever more rarely
                    name, kind = type(self._observer).__name__, type(event).__name__
                    log.exception("%s failed at %s, for time %d", name, kind, self._failures)
