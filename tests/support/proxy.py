"""A proxy in front of one real broker, for faults of the network and of the protocol."""

import asyncio
import contextlib
import struct

from rerankq.dev_broker import HOST, free_port

METADATA, OFFSET_FETCH, FIND_COORDINATOR, LEAVE_GROUP = 3, 9, 10, 13
NOT_COORDINATOR = 16


class KafkaProxy:
    """Listens at `bootstrap_servers`, and at the address that it advertises in the broker's place.

    It may be started again. While `is_flowing` is clear, it passes nothing on, as a frozen broker would.
    """

    def __init__(self, broker: str) -> None:
        self._broker_port = int(broker.rpartition(":")[2])
        self._bootstrap_port, self._advertised_port = free_port(), free_port()
        self.bootstrap_servers = f"{HOST}:{self._bootstrap_port}"
        self.is_flowing = asyncio.Event()
        self.is_flowing.set()
        self.offset_fetches_to_fail = self.leaves_to_fail = 0
        self.metadata_requests: list[bytes] = []
        self._servers: list[asyncio.Server] = []
        self._connections: set[asyncio.Task] = set()

    async def __aenter__(self):
        await self.start()
        return self

    async def __aexit__(self, *_):
        await self.stop()

    async def start(self) -> None:
        ports = self._bootstrap_port, self._advertised_port
        self._servers = [await asyncio.start_server(self._serve, HOST, port) for port in ports]

    async def stop(self) -> None:
        for server in self._servers:
            server.close()
        for connection in self._connections:
            connection.cancel()
        await asyncio.gather(*self._connections)

    async def move(self) -> None:
        """The broker comes back at another address, behind the same bootstrap address."""
        await self.stop()
        self._advertised_port = free_port()
        await self.start()

    async def _serve(self, from_client: asyncio.StreamReader, to_client: asyncio.StreamWriter) -> None:
        self._connections.add(asyncio.current_task())
        with (
            contextlib.closing(to_client),
            contextlib.suppress(OSError, asyncio.IncompleteReadError, asyncio.CancelledError),
        ):
            from_broker, to_broker = await asyncio.open_connection(HOST, self._broker_port)
            with contextlib.closing(to_broker):
                while True:  # One request at a time, as a broker serves them.
                    request = await self._read(from_client)
                    if int.from_bytes(request[:2]) == LEAVE_GROUP and self.leaves_to_fail:
                        self.leaves_to_fail -= 1
                        # Version 1: the correlation id, a throttle time, and the error.
                        _write(to_client, request[4:8] + struct.pack(">ih", 0, NOT_COORDINATOR))
                        continue
                    _write(to_broker, request)
                    _write(to_client, self._rewrite(request, await self._read(from_broker)))
        self._connections.discard(asyncio.current_task())

    async def _read(self, stream: asyncio.StreamReader) -> bytes:
        frame = await stream.readexactly(int.from_bytes(await stream.readexactly(4)))
        await self.is_flowing.wait()
        return frame

    def _rewrite(self, request: bytes, response: bytes) -> bytes:
        api_key = int.from_bytes(request[:2])
        if api_key == METADATA:
            self.metadata_requests.append(request)
        if api_key in (METADATA, FIND_COORDINATOR):
            real, own = (
                HOST.encode() + port.to_bytes(4) for port in (self._broker_port, self._advertised_port)
            )
            return response.replace(real, own)
        if api_key == OFFSET_FETCH and self.offset_fetches_to_fail:
            self.offset_fetches_to_fail -= 1
            # Version 3: the correlation id, a throttle time, no topics, and the error.
            return response[:4] + struct.pack(">iih", 0, 0, NOT_COORDINATOR)
        return response


def _write(stream: asyncio.StreamWriter, frame: bytes) -> None:
    stream.write(len(frame).to_bytes(4) + frame)
