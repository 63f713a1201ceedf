"""The contents of sets on their way in from operators, within a bound for each tenant."""

from collections.abc import Callable

from flowsig.nslp.uni import SetUploadRequest
from flowsig.pattern.members import MAX_BYTES
from signald.protocol.core.state import Refusal

MAX_BYTES_A_TENANT = 3 * MAX_BYTES
"""What a tenant may have uploaded that no service names. Beyond that its oldest uploads go."""
_MAX_UPLOADS = 1024


class Uploads:
    """Tenants go by their names, and administrators by None."""

    def __init__(self) -> None:
        self._partial: dict[str | None, dict[str, bytearray]] = {}
        self._finished: dict[str | None, dict[str, int]] = {}
        self._lengths: dict[tuple[str | None, str], int] = {}

    def __bool__(self) -> bool:
        return any(self._partial.values())

    def add(
        self, tenant: str | None, piece: SetUploadRequest, drop: Callable[[list[str]], None]
    ) -> tuple[int, bytes | None]:
        """Returns how much has come, and the content once it is whole. Raises Refusal."""
        partial, finished = self._partial.setdefault(tenant, {}), self._finished.get(tenant, {})
        have = partial.get(piece.digest, bytearray())
        if piece.offset != len(have) or not piece.data:
            return len(have), None
        needed = sum(map(len, partial.values())) + len(piece.data)
        if needed > MAX_BYTES_A_TENANT or len(partial) >= _MAX_UPLOADS:
            raise Refusal("too many sets are being uploaded at once")
        oldest = []
        while needed + sum(finished.values()) > MAX_BYTES_A_TENANT or len(finished) > _MAX_UPLOADS:
            oldest.append(next(iter(finished)))
            del finished[oldest[-1]]
        if oldest:
            drop(oldest)
        have += piece.data
        partial[piece.digest] = have
        return len(have), bytes(partial.pop(piece.digest)) if len(have) >= piece.total else None

    def finish(self, tenant: str | None, digest: str, size: int) -> None:
        self._finished.setdefault(tenant, {})[digest] = size

    def sweep(self) -> None:
        """Forgets the uploads that have not grown since the last sweep."""
        earlier, self._lengths = self._lengths, {}
        for tenant, partial in self._partial.items():
            for digest, have in list(partial.items()):
                self._lengths[tenant, digest] = len(have)
                if earlier.get((tenant, digest)) == len(have):
                    del partial[digest]
