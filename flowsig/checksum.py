"""The Internet checksum (RFC 1071), for packets that are built or checked in Python."""


def checksum(data: bytes | bytearray, added: int = 0) -> int:
    """Returns the checksum of `data`, which is 0 if they already hold their own.

    `added` is the sum of a pseudo-header that is not part of `data`.
    """
    # 2**16 is 1 modulo 0xFFFF, so the remainder is the ones'-complement sum of the words.
    return -(int.from_bytes(data + bytes(len(data) % 2)) + added) % 0xFFFF
