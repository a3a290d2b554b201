import asyncio
import threading

import httpx
import pytest

from expertd_client import AsyncClient, TransportError
from expertd_client._sse import SseDecoder
from tests.sdk.stub import chunk, events
from tests.support.waiting import wait_for

ENDLESS = {"ignore_eos": True, "temperature": 0}


def test_streams_closed_early_release_their_connections(connect, scripted):
    client, kept = connect(scripted.url, timeout=10, connections=2), []
    for _ in range(3):
        with client.chat_stream("hi", **ENDLESS) as stream:
            next(stream)
        kept += [stream, client.chat_stream("hi", **ENDLESS)]  # so that only closing can free them
        kept[-1].close()
    assert client.chat("<turn>", temperature=0).text == "over"
    wait_for(lambda: client.cluster().routers[0].running == 0)


def test_dropped_streams_release_their_connections(connect, scripted):
    client = connect(scripted.url, timeout=10, connections=2)
    for _ in range(3):
        client.chat_stream("hi", **ENDLESS)
        for _ in client.complete_stream("hi", **ENDLESS):
            break
    assert client.chat("<turn>", temperature=0).text == "over"
    wait_for(lambda: client.cluster().routers[0].running == 0)


def test_a_cancelled_reader_releases_its_connection(scripted):
    async def read(stream, reading):
        async for _ in stream:
            reading.set()

    async def main():
        transport, kept = httpx.AsyncHTTPTransport(limits=httpx.Limits(max_connections=2)), []
        async with AsyncClient(scripted.url, timeout=10, transport=transport) as client:
            for _ in range(3):
                kept.append(await client.complete_stream("hi", n=16, **ENDLESS))
                reader = asyncio.create_task(read(kept[-1], reading := asyncio.Event()))
                await reading.wait()
                reader.cancel()
                with pytest.raises(asyncio.CancelledError):
                    await reader
            assert (await client.chat("<turn>", temperature=0)).text == "over"

    asyncio.run(main())


def test_a_stream_can_be_closed_by_another_than_its_reader(connect, scripted):
    stream = connect(scripted.url).complete_stream("hi", n=16, **ENDLESS)
    next(stream)
    (closer := threading.Thread(target=stream.close)).start()
    assert not any(choice.finish_reason for chunk in stream for choice in chunk.choices)
    closer.join()
    wait_for(lambda: scripted.router().running == 0)


def test_a_stream_that_is_cut_short_raises(connect, stub):
    stub.first((200, {}, events(chunk("a"))))
    stream = connect(stub.url).complete_stream("hi")
    assert next(stream).text == "a"
    with pytest.raises(TransportError, match="ended before"):
        next(stream)


def test_events_may_be_cut_at_any_byte():
    decoder, texts = SseDecoder(httpx.URL("http://127.0.0.1")), []
    for byte in (": keep-alive\n\n" + events(chunk("🦊\u2028"), chunk("b"), "[DONE]")).encode():
        decoder.feed(bytes([byte]))
        texts += [one.text for one in iter(decoder.take, None)]
    decoder.end()
    assert texts == ["🦊\u2028", "b"]
