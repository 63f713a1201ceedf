"""The acceptor and the asyncio client of the Service-UNI, against each other on loopback."""

import asyncio
import contextlib

from flowsig.client.async_connection import AsyncConnection
from flowsig.nslp import messages, uni
from flowsig.nslp.uni import Outcome, Reply
from flowsig.runtime import server

BUSY = messages.encode(Reply("", Outcome.REFUSED, cause="it has too many connections"))


async def answer(accepted, _address):
    """Greets, and then treats each request as the name of its service says."""
    reader, writer = await asyncio.open_connection(sock=accepted)
    stream = messages.Stream(messages.MAX_REQUEST_BYTES)
    with contextlib.closing(writer):
        writer.write(messages.encode(Reply("", Outcome.DONE)))
        while data := await reader.read(4096):
            for request in map(messages.decode, stream.feed(data)):
                if request.service == "fail":
                    raise ConnectionError("it was told to")
                if request.service != "ignore":
                    reply = Reply(request.id, Outcome.DONE, text=request.service)
                    writer.write(messages.encode(reply))


def test_limits_failures_and_reconnecting():
    reported = []

    async def run():
        acceptor = server.Acceptor(
            answer, lambda *words: reported.append(words), limit=9, per_address=1, busy=BUSY
        )
        acceptor.listen(listener := server.on_port("127.0.0.1", 0, backlog=8))
        first, second = (AsyncConnection("edge", *listener.getsockname(), None) for _ in range(2))

        def show(connection, service, timeout_ms=10_000):
            return connection.send(uni.ShowRequest(service=service, timeout_ms=timeout_ms))

        replies = await asyncio.gather(*(show(first, each) for each in "abc"))
        assert [each.text for each in replies] == list("abc")
        busy = await show(second, "a")
        assert (busy.outcome, busy.platform) == (Outcome.REFUSED, "")
        assert busy.cause == "cannot reach edge: it has too many connections"

        lost = await asyncio.gather(show(first, "ignore"), show(first, "fail"))
        assert {(each.outcome, each.cause) for each in lost} == {
            (Outcome.UNKNOWN, "no reply from edge: it closed the connection")
        }
        assert reported == [("127.0.0.1", "it was told to")]

        assert (await show(first, "again")).text == "again"
        late = await show(first, "ignore", timeout_ms=20)
        assert (late.outcome, late.cause) == (Outcome.UNKNOWN, "no reply from edge in time")
        acceptor.close()
        assert (await show(first, "a")).outcome is Outcome.REFUSED

    asyncio.run(run())
