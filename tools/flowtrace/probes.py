"""Turns the parts of a probe into header fields and options. The names are tracebox's."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass, field

from flowsig.text import quoted, suggestion
from flowtrace.errors import BadInput
from flowtrace.packet import ACK, HEADERS, OPTION_KINDS, RST, SYN
from flowtrace.syntax import Part, Value, parts_of

_MAX_OPTION_BYTES = 40
_MAX_PAYLOAD_BYTES = 65_400
_IP_KEYS = {"dscp": 6, "ecn": 2, "tc": 8, "id": 16, "flags": 3, "flowlabel": 20}
_COMPUTED = ("hlen", "length", "checksum")
_SET_ELSEWHERE = {"dst": "HOST", "ttl": "-M and -m", "hoplimit": "-M and -m"}
_SHORTHANDS = {
    "MSS": "mss(1460)",
    "WSCALE": "wscale(14) / nop",
    "SACKP": "nop / nop / sackp",
    "TS": "nop / nop / timestamp",
    "TFO": "nop / nop / tfo",
}


@dataclass
class Probe:
    """The fields that the user chose. The others get random values when it is sent."""

    needs_ip6: bool = False
    ip: dict[str, int] = field(default_factory=dict)
    ip_options: bytes = b""
    layer: str = ""
    header: dict[str, int] = field(default_factory=dict)
    options: bytes = b""
    payload: bytes | None = None

    @property
    def is_syn(self) -> bool:
        return self.layer == "tcp" and self.header.get("flags", SYN) & (SYN | ACK | RST) == SYN


def parse(text: str, payload: bytes | None = None) -> Probe:
    probe, parts = Probe(), parts_of(text)
    if parts[0].name.lower() in ("ip", "ipv6"):
        _add_ip(probe, parts.pop(0))
    for part in parts:
        is_short = part.name in _SHORTHANDS and not part.values and not part.keys
        for each in parts_of(_SHORTHANDS[part.name]) if is_short else [part]:
            _add(probe, each)
    if not probe.layer:
        raise BadInput("probe: it needs TCP, UDP or ICMP")
    if payload is not None:
        if not isinstance(payload, bytes | bytearray):
            raise BadInput(f"the payload must be bytes, not {type(payload).__name__}")
        probe.payload = (probe.payload or b"") + payload
    for what, data, maximum in (
        ("the IP options have", probe.ip_options, _MAX_OPTION_BYTES),
        ("the TCP options have", probe.options, _MAX_OPTION_BYTES),
        ("the payload has", probe.payload or b"", _MAX_PAYLOAD_BYTES),
    ):
        if len(data) > maximum:
            raise BadInput(f"probe: {what} {len(data)} bytes, and {maximum} fit")
    probe.ip_options += bytes(-len(probe.ip_options) % 4)
    probe.options += bytes(-len(probe.options) % 4)
    return probe


def _add_ip(probe: Probe, part: Part) -> None:
    for key in part.keys.keys() & _SET_ELSEWHERE:
        raise BadInput(f"probe: {key} is set by {_SET_ELSEWHERE[key]}")
    probe.ip = _numbers(part, _IP_KEYS)
    probe.needs_ip6 = part.name.lower() == "ipv6"
    if "tc" in probe.ip:
        probe.ip["dscp"], probe.ip["ecn"] = divmod(probe.ip.pop("tc"), 4)


def _add(probe: Probe, part: Part) -> None:
    name = part.name.lower()
    if name in ("ip", "ipv6"):
        raise BadInput(f"probe: {part.name} must come first")
    if name in (*HEADERS, "icmpechoreq", *_IP_OPTIONS) and probe.layer:
        raise BadInput(f"probe: {part.name} cannot follow {probe.layer.upper()}")
    if name in HEADERS:
        keys = {key: bits for key, bits in HEADERS[name].items() if key not in _COMPUTED}
        probe.layer, probe.header = name, _numbers(part, keys)
    elif name == "icmpechoreq":
        probe.layer, probe.header = "icmp", _numbers(part, {"id": 16, "seqno": 16}, in_order=True)
    elif name in _IP_OPTIONS:
        probe.ip_options += _IP_OPTIONS[name](part)
    elif name in _TCP_OPTIONS:
        if probe.layer != "tcp" or probe.payload is not None:
            raise BadInput(f"probe: {part.name} must follow TCP, ahead of the payload")
        probe.options += _TCP_OPTIONS[name](part)
    elif name == "raw":
        if not probe.layer:
            raise BadInput(f"probe: {part.name} must follow TCP, UDP or ICMP")
        probe.payload = (probe.payload or b"") + _data(part)
    else:
        known = ["IP", "IPv6", "ICMPEchoReq", "raw", *HEADERS, *_IP_OPTIONS, *_TCP_OPTIONS]
        hint = suggestion(part.name, [*known, *_SHORTHANDS])
        raise BadInput(f"probe: {quoted(part.name)} is no header or option{hint}")


def _number(value: Value, bits: int, what: str) -> int:
    if isinstance(value, bytes) or value >> bits:
        raise BadInput(f"probe: {what} takes a number from 0 to {2**bits - 1}")
    return value


def _numbers(part: Part, widths: dict[str, int], *, in_order: bool = False) -> dict[str, int]:
    known = f"it takes {', '.join(widths) or 'none'}"
    if part.values and not in_order:
        raise BadInput(f"probe: {part.name} needs KEY=VALUE; {known}")
    if len(part.values) > len(widths):
        raise BadInput(f"probe: {part.name} has too many values; {known}")
    given = dict(zip(widths, part.values, strict=False)) | part.keys
    for key in given:
        if key not in widths:
            raise BadInput(f"probe: {part.name} has no key {quoted(key)}; {known}")
    return {key: _number(each, widths[key], f"{part.name}'s {key}") for key, each in given.items()}


def _fields(part: Part, **fields: tuple[int, int]) -> bytes:
    """Encodes a part's fields. Each is given as its width in bytes and its default."""
    given = _numbers(part, {key: 8 * size for key, (size, _) in fields.items()}, in_order=True)
    return b"".join(given.get(key, usual).to_bytes(size) for key, (size, usual) in fields.items())


def _data(part: Part, bits: int = 8) -> bytes:
    """Joins a part's strings and numbers into bytes."""
    for key in part.keys.keys() - {"data", "cookie"}:
        raise BadInput(f"probe: {part.name} has no key {quoted(key)}")
    return b"".join(
        each if isinstance(each, bytes) else _number(each, bits, part.name).to_bytes(bits // 8)
        for each in (*part.values, *part.keys.values())
    )


def _option(kind: str | int, body: bytes) -> bytes:
    if len(body) > _MAX_OPTION_BYTES:
        raise BadInput(f"probe: an option has {len(body) + 2} bytes, and {_MAX_OPTION_BYTES} fit")
    return bytes([OPTION_KINDS[kind] if isinstance(kind, str) else kind, len(body) + 2]) + body


def _any_option(part: Part) -> bytes:
    kind = part.keys.pop("kind", None)
    if kind is None and not part.values:
        raise BadInput(f"probe: {part.name} needs a kind, as in option(253, 'data')")
    kind = part.values.pop(0) if kind is None else kind
    return _option(_number(kind, 8, f"{part.name}'s kind"), _data(part))


def _mp_capable(part: Part) -> bytes:
    """Encodes MP_CAPABLE. A SYN has a key in version 0 (RFC 6824), and none in 1 (RFC 8684)."""
    given = _numbers(part, {"skey": 64, "rkey": 64, "csum": 1, "version": 4})
    keys = b"".join(given[each].to_bytes(8) for each in ("skey", "rkey") if each in given)
    version = given.get("version", 0 if keys else 1)
    if version == 0 and not keys:
        keys = secrets.token_bytes(8)
    return _option("mptcp", bytes([version, given.get("csum", 0) << 7 | 1]) + keys)


def _mp_join(part: Part) -> bytes:
    given = _numbers(part, {"token": 32, "nonce": 32, "id": 8, "backup": 1})
    words = (given.get(each, secrets.randbits(32)).to_bytes(4) for each in ("token", "nonce"))
    start = bytes([0x10 | given.get("backup", 0), given.get("id", 0)])
    return _option("mptcp", start + b"".join(words))


def _record_route(part: Part) -> bytes:
    slots = _numbers(part, {"slots": 4}, in_order=True).get("slots", 9)
    return bytes([7, 3 + 4 * slots, 4]) + bytes(4 * slots)


_Encoders = dict[str, Callable[[Part], bytes]]
_IP_OPTIONS: _Encoders = {
    "ip_eol": lambda part: b"\0" + _fields(part),
    "ip_nop": lambda part: b"\1" + _fields(part),
    "rr": _record_route,
}
_TCP_OPTIONS: _Encoders = {
    "eol": lambda part: b"\0" + _fields(part),
    "nop": lambda part: b"\1" + _fields(part),
    "mss": lambda part: _option("mss", _fields(part, size=(2, 1460))),
    "wscale": lambda part: _option("wscale", _fields(part, shift=(1, 14))),
    "sackp": lambda part: _option("sackp", _fields(part)),
    "sack": lambda part: _option("sack", _data(part, 32)),
    "timestamp": lambda part: _option(
        "timestamp", _fields(part, val=(4, 1 + secrets.randbits(31)), ecr=(4, 0))
    ),
    "md5": lambda part: _option("md5", _data(part) or secrets.token_bytes(16)),
    "tfo": lambda part: _option("tfo", _data(part)),
    "mpcapable": _mp_capable,
    "mpjoin": _mp_join,
    "option": _any_option,
}
