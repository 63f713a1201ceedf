"""The daemons' server for metrics, on loopback."""

import asyncio
import contextlib

from flowsig.runtime import exporter, metrics


def test_bad_requests_and_a_taken_port_do_no_harm(caplog):
    def source():
        return (metrics.PEER_UP.of(1, "me", f"p{number}") for number in range(100))

    async def ask(port, request):
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        with contextlib.closing(writer), contextlib.suppress(ConnectionResetError):
            writer.write(request)
            writer.write_eof()
            return await reader.read()
        return b""

    async def run():
        own = exporter.Exporter("signald", [source])
        with contextlib.closing(await own.listen("127.0.0.1", 0)) as server:
            port = server.sockets[0].getsockname()[1]
            assert await own.listen("127.0.0.1", port) is None
            for request in (b"", b"GET /metrics", b"GET /metrics " + b"x" * 20_000 + b"\r\n\r\n"):
                assert await ask(port, request) == b""
            assert await ask(port, b"GET /" + b"x" * 20_000 + b" HTTP/1.1\r\n\r\n") == b""
            for start in (b"GET /", b"HEAD /metrics", b"POST /metrics"):
                assert (await ask(port, start + b" HTTP/1.0\r\n\r\n")).startswith(b"HTTP/1.1 404")
            return await ask(port, b"GET /metrics HTTP/1.1\r\n\r\n")

    reply = asyncio.run(run())
    assert (reply.count(b"\nflowsig_peer_up{"), reply.count(b"# TYPE flowsig_peer_up")) == (100, 1)
    (record,) = caplog.records
    assert "Address already in use" in record.getMessage()
