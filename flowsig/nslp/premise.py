"""What a request takes for granted of a host, and only that host can tell."""

from enum import StrEnum
from typing import Annotated

from flowsig.nslp.wire import Object, Tag


class PremiseKind(StrEnum):
    """The facts that a request can take for granted."""

    UNFORWARDED = "unforwarded"
    """The host does not forward what comes in by this NIC and no service takes."""
    TAKES = "takes"
    """The share's ingresses take something, though what is for the host passes by."""
    UPGRADED = "upgraded"
    """The platform knows premises, and so reads its new PMs as the head does."""


class Premise(Object, frozen=True):
    """A fact about one host.

    It is tested when its generation is first prepared, and is not stored.
    """

    platform: Annotated[str, Tag(1)]
    kind: Annotated[PremiseKind, Tag(2)]
    matter: Annotated[str, Tag(3)]
    """What is wrong if it is false. A refusal starts with these words."""
    nic: Annotated[str, Tag(4)] = ""
    family: Annotated[int, Tag(5)] = 0
    """4 or 6; 0 for either."""
