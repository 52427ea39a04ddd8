"""Defines the kinds of number in a result, each with the bounds that a file must keep to."""

from typing import Annotated

import msgspec

# The bounds keep out NaN and infinity too.
Seconds = Annotated[float, msgspec.Meta(ge=1e-15, le=1e15)]
Amount = Annotated[float, msgspec.Meta(ge=0, le=1e30)]
Count = Annotated[int, msgspec.Meta(ge=0, le=2**62)]
Positive = Annotated[int, msgspec.Meta(ge=1, le=2**62)]
# Bytes a second.
Rate = Annotated[float, msgspec.Meta(ge=1e-3, le=1e30)]
