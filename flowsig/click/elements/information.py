"""Elements that only declare something, and that no packet passes."""

from flowsig.click.address_info import attempt
from flowsig.click.element import Element
from flowsig.pm import arguments as a
from flowsig.pm.module import PmError
from flowsig.text import quoted


class _Information(Element):
    ports = "0/0"
    takes_rest = True
    rank = -1


class AddressInfo(_Information):
    """Gives names to IPv4, IPv6 and Ethernet addresses and to prefixes."""

    def configure(self, args: a.Arguments) -> None:
        for name, *values in map(a.words, args.rest):
            if not values:
                raise PmError(f"{quoted(name)} needs an address")
            # An address that is given alone beats that of a prefix.
            for value in sorted(values, key=lambda each: "/" not in each):
                self._define(name, value)

    def _define(self, name: str, value: str) -> None:
        define = self.names.define
        if attempt(a.ethernet, value):
            define(name, "eth", value)
            return
        if (prefix := attempt(a.prefix, value)) is None:
            raise a.expected("an IP address, a prefix or an Ethernet address", value)
        kind, (address, slash, _) = "ip" if prefix.version == 4 else "ip6", value.partition("/")
        if slash:
            define(name, f"{kind}net", str(prefix))
            define(name, "bcast", str(prefix.broadcast_address))
        if attempt(a.address, address) not in (None, prefix.network_address) or not slash:
            define(name, kind, address)


class PortInfo(_Information):
    """Gives names to TCP and UDP ports."""

    def configure(self, args: a.Arguments) -> None:
        for line in args.rest:
            if words := line.partition("#")[0].split():
                number, _, protocol = "".join(words[1:2]).partition("/")
                port = a.integer(0, 0xFFFF)(number)
                for name in (words[0], *words[2:]):
                    for each in [a.choice("tcp", "udp")(protocol)] if protocol else ["tcp", "udp"]:
                        self.names.define(name, each, str(port))


class ScheduleInfo(_Information):
    """Has no effect: a packet runs to its end on the CPU that got it."""

    aliases = "StaticThreadSched AlignmentInfo ClickyInfo"
