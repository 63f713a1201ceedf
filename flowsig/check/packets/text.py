"""Packets as one line of text, such as `tcp 198.18.0.2:40000 > 198.19.0.2:80 syn ttl 5`."""

import re
from collections import deque
from ipaddress import ip_address
from typing import NamedTuple

from flowsig import pattern
from flowsig.check.packets import build, samples
from flowsig.check.packets.fields import (
    FIELDS,
    PROTOCOLS,
    TCP_FLAGS,
    fields_in,
    headers_of,
    protocol_name,
    values_of,
)
from flowsig.compiler import headers as h
from flowsig.compiler.ir.statements import MAX_FRAME_BYTES
from flowsig.pattern import literals, names
from flowsig.pattern.parser import lowered
from flowsig.symbolic.bdd import Undecided
from flowsig.symbolic.sets import Sets
from flowsig.text import quoted, suggestion

_ICMP_TYPES = {names.ICMP: names.ICMP_TYPES, names.ICMP6: names.ICMP6_TYPES}
_CARRIERS = (4, 41)
_IN_FRONT = ("src", "dst", "proto", "sport", "dport", "length")
_OF_IP = {name for name, each in FIELDS.items() if each[0].header is pattern.Header.NETWORK}
_MAX_SHOWN, _DEEPEST = 32, 4
_NATURAL = re.compile(r"(?:(\w+|proto \d+) )?(\S*[.:]\S*?) ?-?> ?(\S*[.:]\S*)(?: (.*))?")
_END = re.compile(r"\[(.*)\](?::(.*))?|([^:]*):([^:]*)|(.*)")


class PacketError(ValueError):
    """The text names no packet."""


class Change(NamedTuple):
    field: str
    before: str
    after: str

    def __str__(self) -> str:
        return f"{self.field} {self.before} -> {self.after}"


def describe(frame: bytes, depth: int = 0) -> str:
    """Writes a frame as one line, without usual values, Ethernet addresses and checksums."""
    at, values, payload = headers_of(frame), values_of(frame), build.payload_of(frame)
    if not at.family:
        return f"hex {frame.hex()}"
    fields, name = fields_in(at), protocol_name(at.protocol)

    def end(address: str, port: str) -> str:
        text = fields[address].show(values[address])
        if port not in values:
            return text
        return f"{text}:{values[port]}" if at.family == 4 else f"[{text}]:{values[port]}"

    words = [f"proto {name}" if name.isdigit() else name, end("src", "sport"), ">"]
    words.append(end("dst", "dport"))
    kinds = {number: name for name, number in _ICMP_TYPES.get(at.protocol, {}).items()}
    for name, value in values.items():
        if name == "flags" and value:
            words.append(fields[name].show(value))
        elif name == "icmp-type" and value in kinds:
            words.append(kinds[value])
        elif name not in _IN_FRONT and (
            value != fields[name].usual or (name == "seq" and values["ack"])
        ):
            words += name, fields[name].show(value)
    if (mss := build.mss_of(frame)) is not None:
        words.append(f"mss {mss}")
    inner = _framed(payload) if at.is_icmp_error or at.protocol in _CARRIERS else b""
    if inner and depth < _DEEPEST and headers_of(inner).has_transport:
        words += "carrying", describe(inner, depth + 1)
    elif any(payload) and len(payload) <= _MAX_SHOWN:
        words += "payload", payload.hex()
    elif payload:
        words.append(f"length {values['length']}")
    return " ".join(words)


def changes(before: bytes, after: bytes) -> list[Change]:
    """Lists the fields that differ, with `mss` and `payload`.

    Checksums and Ethernet do not count.
    """
    old, new = _shown(before), _shown(after)
    if old.get("proto") != new.get("proto"):
        # As at a tunnel's end: what follows the IP header is another thing, and not a changed one.
        old, new = ({n: each[n] for n in each if n in _OF_IP} for each in (old, new))
    return [
        Change(name, old.get(name, "none"), new.get(name, "none"))
        for name in old | new
        if old.get(name) != new.get(name)
    ]


def _shown(frame: bytes) -> dict[str, str]:
    fields = fields_in(headers_of(frame))
    shown = {name: fields[name].show(value) for name, value in values_of(frame).items()}
    if (mss := build.mss_of(frame)) is not None:
        shown["mss"] = str(mss)
    if payload := build.payload_of(frame):
        shown["payload"] = payload.hex()
    return shown


def parse_packet(text: str, within: str = "", is_return: bool = False, sets: Sets = None) -> bytes:
    """Reads a packet: as `describe` writes it, as a pattern, or as `hex` and its bytes.

    What a pattern leaves open is chosen to match the pattern `within` too, if that can be.
    """
    text = " ".join(lowered(text).split())
    if found := re.fullmatch(r"hex\b(.*)|([0-9a-f]{28,})", text):
        return _from_hex(found[1] or found[2] or "")
    try:
        if found := _NATURAL.fullmatch(text):
            return _Reader(*found.groups("")).frame(is_return)
        wanted = pattern.parse(text)
    except pattern.PatternError as error:
        raise PacketError(str(error)) from None
    narrower = [pattern.And((wanted, pattern.parse(within)))] if within else []
    for each in (*narrower, wanted):
        try:
            if frame := samples.sample(each, is_return, sets):
                return frame
        except Undecided as error:
            raise PacketError(str(error)) from None
    raise PacketError(f"no packet was found that matches {quoted(text)}")


def _from_hex(text: str) -> bytes:
    try:
        data = bytes.fromhex(text.replace(":", ""))
    except ValueError:
        raise PacketError("after 'hex' come pairs of hexadecimal digits") from None
    if not h.ETHERNET_SIZE <= len(data) <= MAX_FRAME_BYTES:
        raise PacketError(f"a frame has {h.ETHERNET_SIZE} to {MAX_FRAME_BYTES} bytes")
    as_packet = headers_of(_framed(data))
    is_packet = as_packet.has_transport and as_packet.end == len(data) + h.ETHERNET_SIZE
    return _framed(data) if is_packet and not headers_of(data).family else data


def _framed(packet: bytes) -> bytes:
    family = 6 if packet and packet[0] >> 4 == 6 else 4
    return build.build(family, {})[: h.ETHERNET_SIZE] + packet


class _Reader:
    def __init__(self, protocol: str, source: str, destination: str, rest: str) -> None:
        name = protocol.removeprefix("proto ") or "tcp"
        self._values = {"proto": _number("protocol", name, 8, PROTOCOLS)}
        families = {self._end(source, "src", "sport"), self._end(destination, "dst", "dport")}
        if len(families) > 1:
            raise PacketError("the two addresses must be of one family")
        self._family = families.pop()
        if (self._family, self._values["proto"]) == (6, names.ICMP) and name == "icmp":
            self._values["proto"] = names.ICMP6
        self._fields = fields_in(build.outline(self._family, self._values["proto"]))
        if ("sport" in self._values or "dport" in self._values) and "sport" not in self._fields:
            raise PacketError(f"{name} has no ports")
        self._words, self._payload = deque(rest.split()), b""

    def frame(self, is_return: bool) -> bytes:
        while self._words:
            self._read(self._words.popleft())
        usual = samples.usual_values(self._family, self._values["proto"], is_return)
        if max(self._values.get("length", 0), len(self._payload)) > MAX_FRAME_BYTES - 100:
            raise PacketError(f"a packet has at most {MAX_FRAME_BYTES - 100} bytes here")
        return build.build(self._family, usual | self._values, self._payload)

    def _end(self, text: str, address: str, port: str) -> int:
        found = _END.fullmatch(text)
        host, *number = (each for each in found.groups() if each is not None) if found else [text]
        try:
            given = ip_address(host)
        except ValueError:
            raise PacketError(f"{quoted(host)} is not an IP address") from None
        self._values[address] = int(given)
        if number:
            self._values[port] = _number("port", number[0], 16, names.PORTS)
        return given.version

    def _read(self, word: str) -> None:
        values, words, is_tcp = self._values, self._words, "flags" in self._fields
        kinds = _ICMP_TYPES.get(values["proto"], {})
        has_number = bool(words) and words[0][0].isdigit()
        if is_tcp and not has_number and set(re.split("[,+-]", word)) <= TCP_FLAGS.keys():
            values["flags"] = values.get("flags", 0) | _flags(word)
        elif word in kinds:
            values["icmp-type"] = kinds[word]
        elif word not in (known := [*self._fields, "payload", "carrying", *["mss"] * is_tcp]):
            if word in FIELDS or word in TCP_FLAGS or word == "mss":
                raise PacketError(f"such a packet has no {quoted(word)}")
            hint = suggestion(word, [*known, *kinds, *TCP_FLAGS])
            raise PacketError(f"unknown word {quoted(word)}{hint}")
        elif not words:
            raise PacketError(f"a value is missing after {quoted(word)}")
        elif word == "carrying":
            if words.count(word) >= _DEEPEST:
                raise PacketError(f"packets nest at most {_DEEPEST} deep")
            self._payload = parse_packet(" ".join(words))[h.ETHERNET_SIZE :]
            words.clear()
        elif word == "payload":
            if not re.fullmatch("([0-9a-f]{2})+", words[0]):
                raise PacketError("after 'payload' come pairs of hexadecimal digits")
            self._payload = bytes.fromhex(words.popleft())
        elif word == "flags":
            values[word] = _flags(words.popleft())
        elif word in _IN_FRONT[:3]:
            raise PacketError(f"{quoted(word)} is given already")
        else:
            bits = self._fields[word].bits if word in self._fields else 16
            values[word] = _number(word, words.popleft(), bits, {})


def _flags(text: str) -> int:
    known = TCP_FLAGS | {"none": 0}
    return sum({_number("flag", each, 8, known) for each in re.split("[,+-]", text)}) & 0xFF


def _number(what: str, word: str, bits: int, named: dict[str, int]) -> int:
    value = named.get(word, literals.number(word))
    if value is None or value >> bits:
        hint = suggestion(word, named) if value is None else f": at most {(1 << bits) - 1}"
        raise PacketError(f"{quoted(word)} is no {what}{hint}")
    return value
