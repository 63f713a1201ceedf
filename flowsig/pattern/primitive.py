"""One test of a pattern, such as `src tcp port > 1023`: from its parts to its meaning."""

from collections.abc import Callable

from msgspec import Struct

from flowsig.pattern import names
from flowsig.pattern.literals import Address
from flowsig.pattern.tree import (
    Bytes,
    Compare,
    Field,
    Header,
    Member,
    Operator,
    Pattern,
    PatternError,
    all_of,
    any_of,
    equals,
    full_mask,
    negated,
)

EITHER, BOTH = "src or dst", "src and dst"


class Subject(Struct, frozen=True):
    """What a keyword such as `ttl` reads."""

    field: Field | Bytes
    protocols: tuple[int, ...] = ()
    """The protocols that have the field, of which the first is assumed. Empty if all have it."""
    family: int = 0
    bits: int = 0
    """If it is only a part of the field, its width. `shift` is its distance from the low end."""
    shift: int = 0


NUMERIC = {
    "proto": Subject(Field.PROTOCOL),
    "port": Subject(Field.SRC_PORT),
    "vers": Subject(Field.FAMILY),
    "hl": Subject(Bytes(Header.NETWORK, 0, 1), family=4, bits=4),
    "id": Subject(Bytes(Header.NETWORK, 4, 2), family=4),
    "len": Subject(Field.LENGTH),
    "tos": Subject(Field.TOS),
    "dscp": Subject(Field.TOS, bits=6, shift=2),
    "ect": Subject(Field.TOS, bits=2),
    "ttl": Subject(Field.TTL),
    "opt": Subject(Bytes(Header.TRANSPORT, 13, 1), (names.TCP,)),
    "win": Subject(Bytes(Header.TRANSPORT, 14, 2), (names.TCP,)),
    "type": Subject(Bytes(Header.TRANSPORT, 0, 1), (names.ICMP, names.ICMP6)),
    "code": Subject(Bytes(Header.TRANSPORT, 1, 1), (names.ICMP, names.ICMP6)),
}
WITHOUT_VALUE: dict[str, Pattern] = {
    "frag": equals(Field.FRAGMENT, 1),
    "unfrag": equals(Field.FRAGMENT, 0),
    "ce": Compare(Field.TOS, 3, Operator.EQ, 3),
    "ect": Compare(Field.TOS, 3, Operator.NE, 0),
}
KINDS = frozenset({"host", "net", *NUMERIC, *WITHOUT_VALUE})

_ADDRESS_FIELDS = {
    32: (Field.SRC4, Field.DST4),
    128: (Field.SRC6, Field.DST6),
    48: (Field.SRC_ETHER, Field.DST_ETHER),
}
_IS_FAMILY = {family: equals(Field.FAMILY, family) for family in (4, 6)}
_IS_PROTOCOL = tuple(equals(Field.PROTOCOL, number) for number in range(256))


class Primitive(Struct):
    """The parts of one test, as the parser finds them."""

    kind: str = ""
    """One of KINDS, or `[]` for bytes at an offset."""
    side: str = ""
    family: int = 0
    is_ether: bool = False
    protocols: tuple[int, ...] | None = None
    raw: Bytes | None = None
    mask: int | Address | None = None
    operator: Operator | None = None
    value: int | tuple[int, int] | Address | str | None = None
    """A text is the name of a set."""
    as_click: bool = False

    def meaning(self) -> Pattern:
        if isinstance(self.value, str):
            test = self._set_test(self.value)
        elif self.kind in ("host", "net"):
            test = self._address_test()
        elif self.is_ether:
            raise PatternError(
                "'ether' goes with an Ethernet address, as in 'ether host 2:0:0:0:0:1'"
            )
        elif self.side and self.kind != "port":
            raise PatternError(f"'{self.side}' needs an address or a port after it")
        elif self.value is None:
            return self._valueless_test()
        else:
            test = self._numeric_test()
        return all_of([*self._guards(), test])

    def _guards(self) -> list[Pattern]:
        guards: list[Pattern] = [_IS_FAMILY[self.family]] if self.family else []
        if self.protocols:
            guards.append(any_of(_IS_PROTOCOL[each] for each in self.protocols))
        return guards

    def _valueless_test(self) -> Pattern:
        if self.operator or self.mask is not None:
            raise PatternError(f"a value is missing after '{self.operator or '&'}'")
        if self.kind in WITHOUT_VALUE:
            return all_of([*self._guards(), WITHOUT_VALUE[self.kind]])
        if self.kind == "proto" and self.protocols:
            self.kind = ""
        if self.kind:
            raise PatternError(f"a value is missing after '{self.kind}'")
        if not self.family and not self.protocols:
            raise PatternError("the test is incomplete: write 'ip4', 'ip6', a protocol or 'all'")
        return all_of(self._guards())

    def _set_test(self, name: str) -> Pattern:
        if self.kind not in ("host", "net", "port") or self.is_ether:
            raise PatternError(f"'@{name}' can stand only for IP addresses or for ports")
        if self.mask is not None or self.operator not in (None, Operator.EQ, Operator.NE):
            raise PatternError(f"'@{name}' takes no mask, and no operator but '!='")
        is_port = self.kind == "port"
        if is_port:
            self._subject()
        test = self._sided(
            (Field.SRC_PORT, Field.DST_PORT),
            lambda field: equals(Member(name, field is Field.SRC_PORT, is_port), 1),
        )
        return negated(test) if self.operator is Operator.NE else test

    def _address_test(self) -> Pattern:
        address = self.value
        if not isinstance(address, Address):
            raise PatternError(f"'{self.kind}' needs an address, as in 192.0.2.0/24 or 2001:db8::1")
        if self.operator not in (None, Operator.EQ, Operator.NE):
            raise PatternError(f"addresses cannot be compared with '{self.operator}'")
        family = {32: 4, 128: 6, 48: 0}[address.bits]
        if self.is_ether and family:
            raise PatternError("'ether' needs an Ethernet address, not an IP address")
        if family and self.family not in (0, family):
            raise PatternError(f"'ip{self.family}' does not go with an IPv{family} address")
        fields = _ADDRESS_FIELDS[address.bits]
        mask = self._address_mask(address, full_mask(fields[0]))
        value = address.value & mask
        test = self._sided(fields, lambda field: Compare(field, mask, Operator.EQ, value))
        if family:
            test = all_of([_IS_FAMILY[family], test])
        # A packet of the other family is not from that address either.
        return negated(test) if self.operator is Operator.NE else test

    def _address_mask(self, address: Address, full: int) -> int:
        mask = self.mask
        if mask is None:
            if address.mask is None and self.kind == "net":
                raise PatternError("'net' needs a prefix length or a mask, as in 192.0.2.0/24")
            return full if address.mask is None else address.mask
        if isinstance(mask, Address):
            mask = mask.value if mask.bits == address.bits and mask.mask is None else -1
        if not 0 <= mask <= full or address.mask is not None:
            raise PatternError("the mask does not fit the address")
        return mask

    def _numeric_test(self) -> Pattern:
        subject = self._subject()
        most = (1 << (subject.bits or subject.field.bits)) - 1
        value, operator = self.value, self.operator or Operator.EQ
        if not isinstance(value, int | tuple) or isinstance(self.mask, Address):
            raise PatternError(f"'{self.kind}' needs a number, not an address")
        low, high = value if isinstance(value, tuple) else (value, value)
        mask = most if self.mask is None else self.mask
        if max(high, mask) > most:
            raise PatternError(f"{max(high, mask)} is too large for '{self.kind}': at most {most}")
        if self.kind == "opt":
            if self.operator or self.mask is not None or low != high:
                raise PatternError("a TCP flag takes no operator or mask; write 'tcp and not syn'")
            mask = low
        is_equality = operator in (Operator.EQ, Operator.NE)
        if low != high and not is_equality:
            raise PatternError(f"a range cannot be compared with '{operator}'")
        if low == high and is_equality:
            low = high = low & mask
        mask, low, high = (each << subject.shift for each in (mask, low, high))

        def test(field: Field | Bytes) -> Pattern:
            if low == high:
                return Compare(field, mask, operator, low)
            if operator is Operator.EQ:
                join, at_low, at_high = all_of, Operator.GE, Operator.LE
            else:
                join, at_low, at_high = any_of, Operator.LT, Operator.GT
            return join([Compare(field, mask, at_low, low), Compare(field, mask, at_high, high)])

        if self.kind != "port":
            return test(subject.field)
        # To Click, `port < 1024` is the opposite of `port > 1023`.
        is_less = self.as_click and operator in (Operator.LT, Operator.LE)
        inverse = operator is Operator.NE or is_less
        return self._sided((Field.SRC_PORT, Field.DST_PORT), test, inverse)

    def _subject(self) -> Subject:
        """Returns what is compared, and fills in the family and the protocols that this implies."""
        if self.raw:
            if self.raw.header is Header.NETWORK:
                self.family = self.family or 4
            return Subject(self.raw)
        subject = NUMERIC.get(self.kind)
        if subject is None:
            raise PatternError(f"'{self.kind}' takes no value")
        if subject.family and self.family not in (0, subject.family):
            raise PatternError(f"only IPv{subject.family} has the field '{self.kind}'")
        self.family = self.family or subject.family
        if self.kind == "port":
            self.protocols = self.protocols or (names.TCP, names.UDP)
            if not names.WITH_PORTS.issuperset(self.protocols):
                raise PatternError("only tcp, udp, sctp, dccp and udplite have ports")
        elif subject.protocols:
            self.protocols = self.protocols or subject.protocols[:1]
            if not set(self.protocols) <= set(subject.protocols):
                raise PatternError(f"that protocol has no field '{self.kind}'")
        return subject

    def _sided(
        self, fields: tuple[Field, Field], test: Callable[[Field], Pattern], inverse: bool = False
    ) -> Pattern:
        if self.side in ("src", "dst"):
            return test(fields[self.side == "dst"])
        # `port != 80` is the opposite of `port 80`: neither port is 80.
        return (all_of if (self.side == BOTH) != inverse else any_of)(map(test, fields))
