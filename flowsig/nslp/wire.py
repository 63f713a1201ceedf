"""What a class declares to travel in an NSLP message; `codec` does the rest."""

from dataclasses import dataclass

import msgspec


@dataclass(frozen=True)
class Tag:
    """A field's object type on the wire. A number is never given a second meaning."""

    number: int
    optional: bool = False
    """A receiver that does not know the object passes it on rather than refuse the message."""


class Object(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The base of every class that travels in a message: a value made of tagged fields."""

    unknown: tuple[bytes, ...] = ()
    """Objects of a later version that asked to be passed on, as they came."""
