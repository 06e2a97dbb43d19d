"""The base class of observers, and the guard that keeps their failures from spreading."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Iterable

from kvferry.protocol.events import Event


class Observer(ABC):
    @abstractmethod
    def observe(self, event: Event) -> None:
        """Called with each event of the whole cluster. Those of one process come in order."""

    def close(self) -> None:  # noqa: B027 - most have nothing to save
        """Called when the server stops, with a few seconds to spare."""


log = logging.getLogger(__name__)


class GuardedObserver:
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
