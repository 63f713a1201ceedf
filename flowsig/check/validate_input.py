"""Whether what a user typed is a check, a field or a packet. It loads no more than it must."""

from collections.abc import Collection

from flowsig import pattern
from flowsig.text import quoted, suggestion


def misread(label: str, text: str) -> str | None:
    """Says why a text is no CHECK, FIELD or PACKET, whichever the label names, or returns None."""
    if label == "CHECK":
        from flowsig.check.findings import Check

        return _unknown("check", text, [each.value for each in Check])
    if label == "FIELD":
        from flowsig.check.packets.fields import FIELDS

        return _unknown("field", text, FIELDS)
    from flowsig.check.packets.text import PacketError, parse_packet

    try:
        if "@" in text:  # Only the service can tell what a set holds.
            pattern.parse(text)
        else:
            parse_packet(text)
    except (PacketError, pattern.PatternError) as error:
        return str(error)
    return None


def _unknown(what: str, word: str, known: Collection[str]) -> str | None:
    if word in known:
        return None
    hint = suggestion(word, known) or f"; there are {', '.join(known)}"
    return f"unknown {what} {quoted(word)}{hint}"
