"""Dynamic DNS updates (RFC 2136), signed with TSIG (RFC 8945)."""

import asyncio
from collections.abc import Callable

import dns.asyncquery
import dns.exception
import dns.name
import dns.rcode
import dns.tsig
import dns.update

from flowsig.nslp.nni import DnsName
from flowsig.runtime import privileges
from flowsig.runtime.errors import StartError
from flowsig.runtime.settings import DnsSection

TIMEOUT = 1.5

_Update = tuple[tuple[DnsName, ...], tuple[DnsName, ...], Callable[[str], None]]


class _Unsigned(Exception):
    """The server's reply has no TSIG signature, so anyone may have sent it."""


class DnsUpdater:
    """Sends one update at a time, so that a name's removal and its return keep their order."""

    def __init__(self, section: DnsSection) -> None:
        self._section = section
        try:
            secret = privileges.read(section.key_file).decode().strip()
            self._key = dns.tsig.Key(section.key_name, secret, section.key_algorithm)
            self._zone = dns.name.from_text(section.zone)
        except OSError as error:
            raise StartError(f"[dns] key-file {section.key_file}: {error.strerror}") from None
        except (ValueError, dns.exception.DNSException) as error:
            raise StartError(
                f"[dns] needs valid names, and the secret alone, in base64, in key-file: {error}"
            ) from None
        self._queue: asyncio.Queue[_Update] = asyncio.Queue()
        self._task = asyncio.ensure_future(self._work())

    def update(
        self, add: tuple[DnsName, ...], remove: tuple[DnsName, ...], done: Callable[[str], None]
    ) -> None:
        self._queue.put_nowait((add, remove, done))

    def close(self) -> None:
        self._task.cancel()

    async def _work(self) -> None:
        soon, section = asyncio.get_running_loop().call_soon, self._section
        while True:
            add, remove, done = await self._queue.get()
            failed = f"the DNS update at {section.server} port {section.port} failed"
            try:
                code = await self._send(add, remove)
            except (OSError, dns.exception.Timeout) as error:
                cause = f"{failed}: {getattr(error, 'strerror', None) or 'no answer'}"
                soon(done, cause)
                # The queued updates fail too, since each would wait as long in vain.
                while not self._queue.empty():
                    soon(self._queue.get_nowait()[2], cause)
            except dns.tsig.PeerError as error:
                soon(done, f"{failed}: it refused the key {section.key_name}: {error}")
            except (EOFError, _Unsigned, dns.exception.DNSException) as error:
                soon(done, f"{failed}: {error}")
            else:
                soon(done, f"{failed}: it answered {dns.rcode.to_text(code)}" if code else "")

    async def _send(self, add: tuple[DnsName, ...], remove: tuple[DnsName, ...]) -> dns.rcode.Rcode:
        message = dns.update.UpdateMessage(self._zone, keyring=self._key)
        for name in remove:
            message.delete(f"{name.hostname}.", _record_type(name), name.address)
        for name in add:
            message.add(f"{name.hostname}.", name.ttl, _record_type(name), name.address)
        server, port = self._section.server, self._section.port
        answer = await dns.asyncquery.tcp(message, server, TIMEOUT, port)
        # Before 2.9, dnspython checks a signature only if there is one.
        if not answer.had_tsig and answer.rcode() == dns.rcode.NOERROR:
            raise _Unsigned("its reply is not signed")
        return answer.rcode()


def _record_type(name: DnsName) -> str:
    return "AAAA" if ":" in name.address else "A"
