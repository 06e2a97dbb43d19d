"""What an observer is."""

from abc import ABC, abstractmethod

from kvferry.protocol.events import Event


class Observer(ABC):
    @abstractmethod
    def observe(self, event: Event) -> None:
        """Called with each event of the whole cluster. Those of one process come in order."""

    def close(self) -> None:  # noqa: B027 - most have nothing to save
        """Called when the server stops, with a few seconds to spare."""
