"""Takes the work that was in flight out of a backup.

It may have been acknowledged after the backup was taken, so a broker must not undo it. What the
store lacks, the broker takes back from the platforms. Records are edited as plain JSON, so that
they keep the format that they have.
"""

from collections.abc import Mapping
from typing import Any

import msgspec

from flowsig.runtime.errors import StartError
from svcbrokerd import planning
from svcbrokerd.domain import Usage
from svcbrokerd.store import BROKERS, locks
from svcbrokerd.store.records import BOOKINGS, LEDGER, SERVICES

_HELD = "notes/providers/1/held/"
_ASKED = "notes/providers/1/asked/"

_Records = dict[str, dict[str, Any]]


def dropped_from(values: Mapping[str, bytes]) -> dict[str, bytes]:
    left = {k: v for k, v in values.items() if not k.startswith((locks.PREFIX, BROKERS))}
    try:
        services, bookings, holdings = (_take(left, each) for each in (SERVICES, BOOKINGS, _HELD))
        doomed = {each for record in services.values() for each in record.pop("doomed", ())}
        for attempt in doomed:
            left.pop(_ASKED + attempt, None)
        services = {key: each for key, each in services.items() if each.get("intent")}
        unconfirmed = {key for key, each in holdings.items() if not each.get("is_confirmed")}
        holdings = {key: each for key, each in holdings.items() if key not in unconfirmed}
        changing = {
            record.get("attempt", "")
            for key, record in services.items()
            if locks.PREFIX + SERVICES + key in values
        }
        for key, holding in holdings.items():
            holding["witness"] = ""
            if holding.pop("fallback", None) is not None:
                changing.add(key)
        bookings = _settled(bookings, doomed | unconfirmed, changing)
        booked = Usage()
        for booking in bookings.values():
            booked = planning.plus(booked, msgspec.convert(booking["held"], Usage))
        ledger = msgspec.json.decode(left.get(LEDGER, b"{}"), type=dict[str, Any])
    except (msgspec.DecodeError, KeyError, TypeError) as error:
        raise StartError(f"the backup has a record that cannot be read: {error}") from None
    left[LEDGER] = msgspec.json.encode(ledger | {"booked": booked})
    for prefix, records in ((SERVICES, services), (BOOKINGS, bookings), (_HELD, holdings)):
        left |= {prefix + key: msgspec.json.encode(each) for key, each in records.items()}
    return left


def _take(values: dict[str, bytes], prefix: str) -> _Records:
    keys = [key for key in values if key.startswith(prefix)]
    return {
        key.removeprefix(prefix): msgspec.json.decode(values.pop(key), type=dict[str, Any])
        for key in keys
    }


def _settled(bookings: _Records, unowned: set[str], changing: set[str]) -> _Records:
    kept = {}
    for key, booking in bookings.items():
        # A release is never taken back, so the broker may finish it.
        if not booking.get("is_released"):
            if key in unowned or booking["expires"] is not None:
                continue
            booking["held"] = booking["layout"]["solution"]["usage"]
            booking.pop("coming", None)
            is_changing = booking.pop("alternate", None) is not None or key in changing
            # It may run a change that its intent or its holding does not show yet. Only its head
            # knows how that ended, and a head has no word on a layout without a version.
            if is_changing and booking["layout"].get("version"):
                booking["is_unverified"] = True
        kept[key] = booking
    return kept
