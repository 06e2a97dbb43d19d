"""What `--event` makes happen, and when."""

import re
from dataclasses import dataclass

from kvferry.config.bounds import NonNegativeFloat
from kvferry.config.values import Value
from kvferry.protocol.errors import UsageError
from kvferry.scheduler.scaling import InstanceCounts
from kvferry.simulator.supervised import SupervisedWorld, index_of

_EVENT = re.compile(
    r"(?:(kill|freeze|drain|slow|recover):i?(\d{1,6})|(scale):(\d{1,6})|(restart)())@(.*?)s?"
)


@dataclass(frozen=True)
class ScriptedEvent:
    text: str
    verb: str
    number: int
    """The instance, or how many to scale to."""
    time_s: float

    def __str__(self) -> str:
        return f"--event {self.text}"

    def act_on(self, world: SupervisedWorld) -> None:
        if self.verb == "restart":
            world.restart()
        elif self.verb == "scale":
            world.scale(self.number, "the script says")
        elif name := self._instance(world):
            getattr(world, self.verb)(name)
        else:
            world.record_event("wait", f"{self.text} is skipped, as i{self.number} isn't running")

    def _instance(self, world: SupervisedWorld) -> str | None:
        living = (name for name, instance in world.instances.items() if instance.is_alive)
        return next((name for name in living if index_of(name) == self.number), None)


def read_script(
    events: tuple[str, ...], sizes: InstanceCounts, others: int = 0
) -> tuple[ScriptedEvent, ...]:
    """`scale` is for the model of these `sizes`. The other models may have so many instances."""
    script = [_read_event(text) for given in events for text in given.split(",") if text]
    most = others + max([sizes.most, *(event.number for event in script if event.verb == "scale")])
    for event in script:
        if event.verb == "scale":
            sizes.check(event.number)
        elif event.number >= most:
            raise UsageError(f"{event} names no instance. They go from i0 to i{most - 1}.")
    return tuple(script)


def _read_event(text: str) -> ScriptedEvent:
    if not (found := _EVENT.fullmatch(text.lower())):
        raise UsageError(
            f"Can't read --event {text}. It is kill:i0, freeze:i0, drain:i0, slow:i0, recover:i0, "
            "scale:8 or restart, then @ and a time in seconds, as in kill:i0@30."
        )
    verb, number, time = (group for group in found.groups() if group is not None)
    time_s = Value(time, f"The time in --event {text}").parse(NonNegativeFloat)
    return ScriptedEvent(text, verb, int(number or 0), time_s)
