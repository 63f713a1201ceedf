"""This platform as the protocol sees it: its name and addresses, its epoch and its stamps."""

import ipaddress
from collections.abc import Callable

from msgspec import Struct

from flowsig.nslp.model import Platform

MAX_STAMP = 1 << 62


class LocalPlatform(Struct):
    """The identity of this platform, and the source of the stamps that it issues as a head."""

    me: Platform
    service_address: str
    """Where the Service-UNI listens. A request may name the head by either address."""
    epoch: int
    microseconds: Callable[[], int]
    _last_stamp: int = 0

    def new_stamp(self) -> int:
        """Returns a stamp above all earlier ones.

        Stamps are at least two apart. A participant sets its floor to one below the stamp that it
        prepares, and that floor must not be mistaken for the stamp of an earlier generation.
        """
        self._last_stamp = max(self._last_stamp + 2, self.microseconds())
        return self._last_stamp

    def pass_stamp(self, stamp: int) -> None:
        """Makes all later stamps exceed this one, even if the clock has gone back."""
        if stamp < MAX_STAMP:
            self._last_stamp = max(self._last_stamp, stamp)

    def is_own_address(self, address: str) -> bool:
        return address in (self.me.address, self.service_address) or self._listens_everywhere()

    def address_error(self, platform: Platform) -> str:
        """Returns why the others would not find this platform where an FPR says that it is."""
        me = self.me
        if platform.port == me.port and (
            platform.address == me.address or self._listens_everywhere()
        ):
            return ""
        return (
            f"the route has {me.name} at {platform.address} port {platform.port}, "
            f"but it listens at {me.address} port {me.port}"
        )

    def _listens_everywhere(self) -> bool:
        return ipaddress.ip_address(self.me.address).is_unspecified
