"""A service as it is wanted: what `lang` reads from a file, and `client` puts in force."""

from msgspec import Struct

from flowsig.nslp.broker import Intent
from flowsig.nslp.model import Fpr
from flowsig.nslp.uni import SetupRequest


class Definition(Struct, frozen=True):
    """A service as a file defines it: a request for a head, or an intent for a broker."""

    wanted: SetupRequest | Intent
    target: tuple[str, int] | None = None
    """The address and port of the head's Service-UNI."""
    broker_timeout: float = 30.0
    """The seconds to wait for a broker. A SetupRequest has a timeout of its own."""
    folder: str | None = None
    """The name of the folder that an intent comes from. A SetupRequest has that too."""

    @property
    def service(self) -> str:
        return self.wanted.service

    @property
    def fpr(self) -> Fpr:
        if isinstance(self.wanted, Intent):
            raise ValueError(f"the broker chooses the route of {self.service}")
        return self.wanted.fpr
