"""Numbers with limits, which msgspec enforces wherever a user gives one."""

from typing import Annotated

from msgspec import Meta

# The upper limits keep out infinity, and integers too large for a message.
PositiveInt = Annotated[int, Meta(gt=0, le=2**53)]
NonNegativeInt = Annotated[int, Meta(ge=0, le=2**53)]
PositiveFloat = Annotated[float, Meta(gt=0, le=1e12)]
NonNegativeFloat = Annotated[float, Meta(ge=0, le=1e12)]
Port = Annotated[int, Meta(ge=0, le=65535)]
Text = Annotated[str, Meta(min_length=1)]
