"""A TCP proxy on loopback that throttles, stalls or aborts connections."""

import asyncio
import socket
from contextlib import suppress
from typing import Self

from shufflefl_mq.parties.runtime.runner import gather_or_cancel

_HOST = "127.0.0.1"
# The kernel's default buffers hold megabytes, which would hide the throttling from a sender.
_BUFFER_BYTES = 64 << 10
_READS_PER_SECOND = 20


class FaultProxy:
    """Forwards connections from `port` to `target_port`, as an async context manager.

    It passes bytes unread, so TLS goes through. Call its methods on its own event loop.
    """

    def __init__(self, target_port: int) -> None:
        self._target_port = target_port
        self._listener = _create_socket()
        self._listener.bind((_HOST, 0))
        self._listener.listen(1024)
        self.port: int = self._listener.getsockname()[1]
        self._bytes_per_second: float | None = None
        self._forwarding_enabled = asyncio.Event()
        self._forwarding_enabled.set()
        self._connections: set[asyncio.Task[None]] = set()

    async def __aenter__(self) -> Self:
        self._accept_task = asyncio.create_task(self._accept_connections())
        return self

    async def __aexit__(self, *_: object) -> None:
        self._accept_task.cancel()
        self.abort_connections()
        await asyncio.wait([self._accept_task, *self._connections])
        self._listener.close()

    def limit_bandwidth(self, bytes_per_second: float) -> None:
        """Limit each connection, in each direction."""
        self._bytes_per_second = bytes_per_second

    def pause_forwarding(self) -> None:
        """Stop forwarding without closing or losing anything, as a failed route does."""
        self._forwarding_enabled.clear()

    def clear_faults(self) -> None:
        """Resume forwarding, with no bandwidth limit."""
        self._bytes_per_second = None
        self._forwarding_enabled.set()

    def abort_connections(self) -> None:
        """Close the open connections. New ones are still accepted."""
        for connection in self._connections:
            connection.cancel()

    async def _accept_connections(self) -> None:
        while True:
            client_socket, _ = await asyncio.get_running_loop().sock_accept(self._listener)
            self._connections.add(connection := asyncio.create_task(self._forward_connection(client_socket)))
            connection.add_done_callback(self._connections.discard)

    async def _forward_connection(self, client_socket: socket.socket) -> None:
        with client_socket, _create_socket() as server_socket, suppress(OSError, EOFError):
            await asyncio.get_running_loop().sock_connect(server_socket, (_HOST, self._target_port))
            await gather_or_cancel(
                self._copy_bytes(client_socket, server_socket), self._copy_bytes(server_socket, client_socket)
            )

    async def _copy_bytes(self, source: socket.socket, sink: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        while True:
            rate, data = self._bytes_per_second, b""
            with suppress(OSError):  # A reset is forwarded as end of file, and only after any pause.
                data = await loop.sock_recv(source, int(rate / _READS_PER_SECOND) + 1 if rate else _BUFFER_BYTES)
            if rate := self._bytes_per_second:
                await asyncio.sleep(len(data) / rate)
            await self._forwarding_enabled.wait()
            if not data:
                raise EOFError
            await loop.sock_sendall(sink, data)


def _create_socket() -> socket.socket:
    sock = socket.socket()
    sock.setblocking(False)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _BUFFER_BYTES)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return sock
