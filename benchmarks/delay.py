"""A TCP proxy on loopback that delays all bytes: `python -m benchmarks.delay PORT TARGET_PORT ROUND_TRIP_MS`."""

import asyncio
import contextlib
import sys

from benchmarks.servers import HOST


async def pump(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, seconds: float) -> None:
    loop = asyncio.get_running_loop()
    with contextlib.suppress(OSError):
        while data := await reader.read(2**18):
            loop.call_later(seconds, writer.write, data)
    loop.call_later(seconds, writer.close)


async def main(port: int, target: int, round_trip_ms: int) -> None:
    async def carry(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError):
            far_reader, far_writer = await asyncio.open_connection(HOST, target)
            seconds = round_trip_ms / 2000
            await asyncio.gather(pump(reader, far_writer, seconds), pump(far_reader, writer, seconds))

    await (await asyncio.start_server(carry, HOST, port)).serve_forever()


if __name__ == "__main__":
    asyncio.run(main(*map(int, sys.argv[1:])))
