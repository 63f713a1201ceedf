from enum import StrEnum
from functools import cache
from itertools import pairwise

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flowsig.nslp import codec, messages, nni, uni
from flowsig.nslp.codec import DecodeError
from flowsig.nslp.model import Generation, Platform, ServiceKey
from flowsig.nslp.wire import Object
from tests.nslp import reference
from tests.routes import chain

KEY = ServiceKey("p", "t", "1", "f")
ROUTE = chain([Platform(name, "192.0.2.1", 50002) for name in "pqr"])
PREPARE = messages.encode(nni.Prepare(Generation(KEY, 1, 2, 3, ROUTE, (4, 5)), 1000))


@cache
def values(kind):
    if issubclass(kind, StrEnum):
        return st.sampled_from(kind)
    if not issubclass(kind, Object):
        simple = {str: st.text(max_size=5), bytes: st.binary(max_size=5), bool: st.booleans()}
        return simple.get(kind, st.integers(0, 2**63 - 1))
    parts = {}
    for field in codec.fields(kind):
        part = values(field.kind)
        if field.repeated:
            part = st.lists(part, max_size=2).map(tuple)
        elif field.default is not msgspec.NODEFAULT:
            part = st.just(field.default) | part
        parts[field.name] = part
    return st.builds(kind, **parts)


@pytest.mark.parametrize("kind", messages.TYPES.values(), ids=lambda kind: kind.__name__)
@settings(max_examples=10)
@given(data=st.data())
def test_every_message_round_trips(kind, data):
    message = data.draw(values(kind))
    assert messages.decode(messages.encode(message)) == message


def decodes_or_is_refused(data):
    try:
        message = messages.decode(data)
    except DecodeError as error:
        assert str(error)
    else:
        assert messages.decode(messages.encode(message)) == message


@given(st.sampled_from(list(messages.TYPES)), st.binary(max_size=64))
def test_any_bytes_give_a_message_or_a_clean_error(number, body):
    decodes_or_is_refused(body)
    decodes_or_is_refused(messages.HEADER.pack(1, number, len(body)) + body)


@settings(max_examples=500)
@given(st.lists(st.tuples(st.integers(0, len(PREPARE) - 1), st.integers(0, 255)), max_size=3))
def test_a_damaged_message_gives_a_message_or_a_clean_error(changes):
    data = bytearray(PREPARE)
    for index, value in changes:
        data[index] = value
    decodes_or_is_refused(bytes(data))


def test_the_bytes_are_as_the_manual_gives_them():
    assert messages.encode(nni.Abort(KEY, 0x0102)) == bytes.fromhex(
        "01 42 0000 0000002a"
        "0001 0000001c"
        "0001 00000001 70  0002 00000001 74  0003 00000001 31  0004 00000001 66"
        "0002 00000002 0102"
    )


def test_no_class_uses_a_tag_twice():
    seen, unseen = set(), list(messages.TYPES.values())
    while unseen:
        seen.add(kind := unseen.pop())
        tags = [field.tag.number for field in codec.fields(kind)]
        assert len(set(tags)) == len(tags), kind
        unseen += {each.kind for each in codec.fields(kind) if issubclass(each.kind, Object)} - seen


def with_object(word):
    return codec.encode(KEY) + codec.HEADER.pack(word, 3) + b"new"


def test_an_unknown_mandatory_object_is_refused():
    with pytest.raises(DecodeError, match="mandatory object 99"):
        codec.decode(ServiceKey, with_object(99))


def test_an_unknown_object_can_ask_to_be_ignored():
    assert codec.decode(ServiceKey, with_object(codec.IGNORE | 99)) == KEY


def test_an_unknown_object_can_ask_to_be_passed_on():
    data = with_object(codec.FORWARD | 99)
    assert codec.encode(codec.decode(ServiceKey, data)) == data


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("0001 00000001 70", "lacks its tenant"),
        ("0001 00000001 70 0001 00000001 70", "head twice"),
        ("0001 00000002 70", "past the end"),
        ("0001 0000", "inside an object's header"),
        ("0001 00000001 ff", "head of ServiceKey is not UTF-8"),
    ],
)
def test_each_flaw_has_its_own_error(body, cause):
    with pytest.raises(DecodeError, match=cause):
        codec.decode(ServiceKey, bytes.fromhex(body))


def test_zero_is_told_from_absent():
    fields = {"service": "1", "tenant": "t", "flow": "f", "head": "h"}
    for expected in (None, 0, 1):
        request = uni.DeleteRequest(**fields, expected=expected)
        assert messages.decode(messages.encode(request)).expected == expected


@given(st.lists(st.integers(0, 2 * len(PREPARE))))
def test_a_stream_may_be_cut_anywhere(cuts):
    data, stream = PREPARE * 2, messages.Stream(len(PREPARE))
    edges = [0, *sorted(cuts), len(data)]
    pieces = [data[start:end] for start, end in pairwise(edges)]
    assert [each for piece in pieces for each in stream.feed(piece)] == [PREPARE, PREPARE]


def test_a_message_past_the_limit_is_refused_by_its_header():
    with pytest.raises(DecodeError, match="the limit is 100"):
        messages.Stream(100).feed(PREPARE[:8])


def test_the_id_of_a_request_from_a_later_version_is_found():
    data = bytearray(messages.encode(uni.ListRequest(id="abc")))
    data[1] = 63
    with pytest.raises(DecodeError, match="message type 63"):
        messages.decode(bytes(data))
    assert messages.request_id(bytes(data)) == "abc"


def test_the_manual_is_current():
    assert reference.PAGE.read_text() == reference.page(), "run python -m tests.nslp.reference"
