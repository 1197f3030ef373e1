"""Exchanges messages with each WebSocket URL, and checks that each one comes back."""
import asyncio
import sys

import websockets


async def main():
    for url in sys.argv[1:]:
        async with websockets.connect(url, open_timeout=60) as socket:
            for i in range(20):
                message = str(i) * 10_000
                await socket.send(message)
                assert await socket.recv() == message


asyncio.run(main())
