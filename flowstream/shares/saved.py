"""What a restarted flowstream must know of each share, in a pinned map beside the rest.

A document is written before its share touches the kernel, and deleted after. So whenever the
daemon dies, installing every document again makes the kernel's state whole.
"""

import msgspec

from flowsig.bpf.maps import Map
from flowsig.nslp.platform_api import Share
from flowstream.programs.layout import DOCUMENT_KEY, DOCUMENT_PAGE

_PAGE_BYTES = DOCUMENT_PAGE.fields["data"][1].size
_PROTECTED = b"\xc1"
"""Begins the document of a share that 2b4f961 must not adopt, as it would run it in the clear
or without its replicas. MessagePack never uses this byte, so that release refuses to start."""


class Document(msgspec.Struct, frozen=True):
    share: Share
    program: int
    service_slot: int
    pm_slots: tuple[int, ...]
    adopted: dict[str, str] = {}


class _Record(msgspec.Struct):
    record: bytes


class _RecordOnly(msgspec.Struct):
    share: _Record


_decode_record = msgspec.msgpack.Decoder(_RecordOnly).decode
_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(Document).decode


class Documents:
    """Stores each share's document in pages. A document counts as long as its page 0 is there."""

    def __init__(self, table: Map) -> None:
        self._table = table
        self._pages: dict[int, int] = {}

    def recover(self) -> list[tuple[int, int]]:
        """Returns each saved share's number and its `opened`, and deletes the stray pages."""
        keys = [DOCUMENT_KEY.unpack(key) for key in self._table]
        found = {}
        for number in (key["share"] for key in keys if key["page"] == 0):
            first = DOCUMENT_PAGE.unpack(self._page(number, 0))
            found[number], self._pages[number] = first["opened"], -(-first["size"] // _PAGE_BYTES)
        for key in keys:
            if key["share"] not in found:
                self._table.discard(DOCUMENT_KEY.pack(**key))
        return sorted(found.items())

    def read(self, number: int) -> Document:
        return _decode(self._bytes(number))

    def record(self, number: int) -> bytes:
        return _decode_record(self._bytes(number)).share.record

    def write(self, number: int, document: Document) -> None:
        tunnels = document.share.tunnels
        is_protected = any(each.encryption or (each.is_border and each.secret) for each in tunnels)
        is_protected |= bool(document.share.stages)
        data = _PROTECTED * is_protected + _encode(document)
        self._pages[number] = -(-len(data) // _PAGE_BYTES)
        for page in reversed(range(self._pages[number])):
            piece = data[page * _PAGE_BYTES : (page + 1) * _PAGE_BYTES]
            key = DOCUMENT_KEY.pack(share=number, page=page)
            self._table[key] = DOCUMENT_PAGE.pack(size=len(data), data=piece)

    def set_opened(self, number: int, opened: int) -> None:
        """Records 0 if the share's entries are shut, or a number that orders the activations."""
        page = DOCUMENT_PAGE.unpack(self._page(number, 0)) | {"opened": opened}
        self._table[DOCUMENT_KEY.pack(share=number)] = DOCUMENT_PAGE.pack(**page)

    def delete(self, number: int) -> None:
        for page in range(self._pages.pop(number, 0)):
            self._table.discard(DOCUMENT_KEY.pack(share=number, page=page))

    def _bytes(self, number: int) -> bytes:
        pages = [DOCUMENT_PAGE.unpack(self._page(number, at)) for at in range(self._pages[number])]
        data = b"".join(page["data"] for page in pages)[: pages[0]["size"]]
        return data.removeprefix(_PROTECTED)

    def _page(self, number: int, page: int) -> bytes:
        found = self._table.get(DOCUMENT_KEY.pack(share=number, page=page))
        if found is None:
            raise ValueError(f"page {page} of the pinned document of share {number} is missing")
        return found
