from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from flowsig.gist.errors import GistError
from flowsig.gist.messages import MAX_OBJECT_VALUE
from flowsig.gist.pieces import MAX_PIECE, Payload, Reassembler, split


def test_literal_bytes():
    expected = "01 00 0002 00000002 0000000000000007 0000000000000009 68690000"
    assert list(split(Payload(7, 9, b"hi"))) == [bytes.fromhex(expected)]


@given(st.integers(0, 3), st.integers(-5, 5))
def test_what_is_split_is_joined(whole_pieces, more):
    payload = Payload(1, 2, Random(0).randbytes(max(0, whole_pieces * MAX_PIECE + more)))
    parts, reassembler = list(split(payload)), Reassembler()
    assert all(len(part) % 4 == 0 and len(part) <= MAX_OBJECT_VALUE for part in parts)
    assert [reassembler.add(part) for part in parts] == [None] * (len(parts) - 1) + [payload]
    assert reassembler.held == 0


def first_piece(number, size):
    return next(split(Payload(1, number, bytes(size))))


@pytest.mark.parametrize(
    ("parts", "cause"),
    [
        ([b""], "without its header"),
        ([b"\2" + first_piece(1, 4)[1:]], "version 2"),
        ([first_piece(1, 8)[:-4]], "wrong length"),
        ([first_piece(1, 2**24 + 1)], "the limit is"),
        ([first_piece(1, 20_000)] * 2, "wrong length"),
        ([first_piece(1, 40_000), first_piece(2, 40_000)], "before the end of the last"),
    ],
)
def test_a_wrong_piece_is_refused(parts, cause):
    reassembler = Reassembler()
    for part in parts[:-1]:
        reassembler.add(part)
    with pytest.raises(GistError, match=cause):
        reassembler.add(parts[-1])
