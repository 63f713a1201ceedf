"""Which replies of a DNS server count as success. Knot's are in end_to_end/test_claims.py."""

import asyncio

import dns.message
import dns.rcode
import dns.tsig
import pytest

from flowsig.nslp.nni import DnsName
from flowsig.runtime.settings import DnsSection
from signald.adapters.dns_update import DnsUpdater

SECRET = "c2VjcmV0IG9mIHRoZSB0ZXN0"
KEY = dns.tsig.Key("flowsig", SECRET)
from_wire = dns.message.from_wire


def lenient_from_wire(wire, **options):
    """Before 2.9, dnspython checks a signature only if the reply has one."""
    has_additional_records = any(wire[10:12])
    return from_wire(wire, **options) if has_additional_records else from_wire(wire)


@pytest.mark.parametrize("reader", [from_wire, lenient_from_wire])
@pytest.mark.parametrize(
    ("key", "code", "is_success"),
    [
        (KEY, dns.rcode.NOERROR, True),
        (KEY, dns.rcode.REFUSED, False),
        (None, dns.rcode.NOERROR, False),
        (dns.tsig.Key("flowsig", b"another secret"), dns.rcode.NOERROR, False),
        (dns.tsig.Key("other", SECRET), dns.rcode.NOERROR, False),
    ],
    ids=["signed", "refused", "unsigned", "other secret", "other name"],
)
def test_success_takes_a_valid_signature(tmp_path, monkeypatch, reader, key, code, is_success):
    monkeypatch.setattr(dns.message, "from_wire", reader)
    (tmp_path / "key").write_text(SECRET)
    asked = []

    async def serve(incoming, outgoing):
        size = int.from_bytes(await incoming.readexactly(2))
        asked.append(from_wire(await incoming.readexactly(size), keyring=KEY))
        reply = dns.message.make_response(asked[0])
        reply.set_rcode(code)
        reply.tsig = None
        if key is not None:
            reply.use_tsig(key)
        wire = reply.to_wire()
        outgoing.write(len(wire).to_bytes(2) + wire)
        outgoing.close()

    async def run():
        async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
            section = DnsSection(
                server="127.0.0.1",
                port=server.sockets[0].getsockname()[1],
                zone="example.org",
                key_name="flowsig",
                key_file=tmp_path / "key",
            )
            updater, cause = DnsUpdater(section), asyncio.Future()
            name = DnsName(hostname="www.example.org", address="192.0.2.1", ttl=60)
            updater.update((name,), (), cause.set_result)
            try:
                return await asyncio.wait_for(cause, 30)
            finally:
                updater.close()

    cause = asyncio.run(run())
    assert len(asked) == 1 and "no answer" not in cause
    assert (cause == "") == is_success, cause
