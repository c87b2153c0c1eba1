"""What a method's numbers are. Apart from the rest, since registering a method needs no torch."""

from typing import Literal

Returns = Literal["contributions", "sensitivities", "mask"]
