"""All that crosses the Inter-AS NNI. docs/providers.md lists it.

No field here can hold a platform's name, an inner address, a load or the text of a refusal.
"""

from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from flowsig.nslp.broker_api import MAX_CHAIN_LENGTH, MAX_FIGURE
from svcbrokerd.domain import Border, KeyText, PartState, Port, Revision, Segment

VERSION = 1
MAX_MESSAGE_BYTES = 4 << 20
MAX_RANGES = 128
MAX_PARTIES = 9
MAX_PARTS = 10_000
"""The most parts in one message."""

Id = Annotated[str, Meta(pattern=r"\A[0-9a-f]{32}\Z")]
Name = Annotated[str, Meta(pattern=r"\A[^\x00-\x1f\x7f]{1,64}\Z")]
Word = Annotated[str, Meta(pattern=r"\A[a-z-]{1,20}\Z")]
Address = Annotated[str, Meta(pattern=r"\A[0-9a-fA-F:./]{0,49}\Z")]
Figure = Annotated[float, Meta(ge=0, le=MAX_FIGURE)]
Position = Annotated[int, Meta(ge=0, le=MAX_CHAIN_LENGTH)]
Range = tuple[Position, Position]
"""A sub-chain, as a slice of the chain. With an empty one a provider just forwards."""


class _Body(Struct, frozen=True, tag_field="op", tag=str.lower):
    pass


class Locate(_Body, frozen=True):
    destination: Address


class Reach(_Body, frozen=True):
    length: Annotated[int, Meta(ge=0, le=128)] | None
    """The length of its longest prefix that covers the destination."""
    borders: Annotated[tuple[Name, ...], Meta(max_length=1000)]
    """The providers that it has a border with."""


class Ask(_Body, frozen=True):
    segment: Segment
    """The segment with the whole chain, and the traffic as it is ahead of that."""
    ranges: Annotated[tuple[Range, ...], Meta(max_length=MAX_RANGES)]
    instead_of: Id | None = None
    """A part of the asker's that would go first, and so is not counted."""
    session: Id | None = None
    """The id of the one comparison that may follow the bids."""


class Bid(Struct, frozen=True):
    price: Figure
    delay: Figure


class Bids(_Body, frozen=True):
    bids: tuple[Bid | Word, ...]
    """For each range a bid, or the constraint that fails."""


class Compare(_Body, frozen=True):
    session: Id
    parties: Annotated[tuple[tuple[Name, Address], ...], Meta(max_length=MAX_PARTIES)]
    """Each provider with the broker that takes part. The candidates come first."""
    candidates: Annotated[int, Meta(ge=2, le=MAX_PARTIES)]


class Shares(_Body, frozen=True):
    session: Id
    round: Annotated[int, Meta(ge=1, le=3)]
    shares: Annotated[bytes, Meta(max_length=2048)]


class Reserve(_Body, frozen=True):
    booking: Id
    segment: Segment
    lease: Figure
    price: Figure
    """The most that it may cost."""


class Terms(Struct, frozen=True):
    """What a provider wants and can do at one of its borders."""

    insists: bool
    """Its configuration wants the border to be encrypted."""
    seals: bool = False
    key: KeyText = ""
    port: Port = 0
    """Its public key there, if it can encrypt, and that key's UDP port."""


class Reserved(_Body, frozen=True):
    bid: Bid
    entry: Address
    exit: Address
    """The addresses of its two borders. One is empty at an end point."""
    confines: bool = False
    """It heeds the segment's `confined_to`. An earlier release does not say so."""
    entry_terms: Terms | None = None
    exit_terms: Terms | None = None
    """The first release gives none. It would also ignore the segment's `encrypt`."""


class Build(_Body, frozen=True):
    booking: Id
    entry: Border
    exit: Border | None


class Confirm(_Body, frozen=True):
    booking: Id
    witness: Name
    """The provider that is confirmed last, and so knows whether all were."""


class Release(_Body, frozen=True):
    booking: Id


class Inquire(_Body, frozen=True):
    origin: Name
    booking: Id


class Standing(_Body, frozen=True):
    confirmed: bool | None
    """Whether the part is confirmed, or None while it still may be."""


class Amend(_Body, frozen=True):
    """Books room for another revision of a part, between the same ends. Answered by Reserved."""

    booking: Id
    segment: Segment
    revision: Revision
    lease: Figure
    """Unless it is concluded by then, the part goes back to the revision that runs now."""
    is_dry: bool = False
    """Only says whether it fits, and at what price."""


class Apply(_Body, frozen=True):
    booking: Id
    revision: Revision


class Conclude(_Body, frozen=True):
    """Makes the part run this revision, if it has it, and gives any other up."""

    booking: Id
    revision: Revision


class Concluded(_Body, frozen=True):
    state: PartState
    has_changed: bool


class Watch(_Body, frozen=True):
    """Answered by Parts as soon as one of the asker's parts changes, or after a while."""

    feed: Id | None = None
    position: Annotated[int, Meta(ge=0)] = 0
    """The feed and the position of the last answer."""


class Parts(_Body, frozen=True):
    feed: Id
    """If it is not the one that was asked for, earlier answers count no longer."""
    position: Annotated[int, Meta(ge=0)]
    parts: Annotated[dict[Id, PartState], Meta(max_length=MAX_PARTS)]
    has_more: bool = False


class Done(_Body, frozen=True):
    pass


class Refused(_Body, frozen=True):
    constraint: Word


Request = (
    Locate
    | Ask
    | Compare
    | Shares
    | Reserve
    | Build
    | Confirm
    | Release
    | Inquire
    | Amend
    | Apply
    | Conclude
    | Watch
)
Reply = Reach | Bids | Shares | Reserved | Standing | Concluded | Parts | Done | Refused


class Envelope(Struct, frozen=True):
    version: int
    id: int
    """A reply has its request's. A request with 0 gets none."""
    body: msgspec.Raw


def encode(number: int, body: Request | Reply) -> bytes:
    return msgspec.json.encode({"version": VERSION, "id": number, "body": body})


ENVELOPES = msgspec.json.Decoder(Envelope)
REQUESTS: msgspec.json.Decoder[Request] = msgspec.json.Decoder(Request)
REPLIES: msgspec.json.Decoder[Reply] = msgspec.json.Decoder(Reply)
UNREADABLE = (msgspec.DecodeError, UnicodeError, RecursionError)
