"""A socket with idle timeouts, which a slow connection never reaches while bytes are transferred.

aiormq's heartbeat waits for whole frames and detects silence only after three periods, so bytes are counted here.
"""

import asyncio
import fcntl
import ssl
import struct
import termios
from collections.abc import Awaitable, Iterable
from typing import Any

from aiormq import TransportFactory
from yarl import URL

from shufflefl_mq.protocol.messages.framing import MAX_MESSAGE_BYTES
from shufflefl_mq.transport.interface import ALARM_LISTENER, BrokerError

IDLE_TIMEOUT_SECONDS = 30.0
CLOSED_REASON = "the connection closed"

_POLLS_PER_TIMEOUT = 6
_MIN_PROGRESS_BYTES = 256  # More than heartbeats transfer between two polls.


def get_heartbeat_seconds() -> int:
    """Return the AMQP heartbeat interval, which keeps a live broker well within `IDLE_TIMEOUT_SECONDS`."""
    return round(IDLE_TIMEOUT_SECONDS * 2 / 3)


class _CountingReader(asyncio.StreamReader):
    received_bytes = 0

    def feed_data(self, data: Iterable[Any]) -> None:
        self.received_bytes += len(data)  # type: ignore[arg-type]
        super().feed_data(data)


class WatchedSocket(TransportFactory):
    """Opens the socket of one connection, and aborts it when it is idle or a call on it makes no progress."""

    def __init__(self, url: URL, tls: ssl.SSLContext | None) -> None:
        self._tls = tls if url.scheme == "amqps" else None
        self._port = url.port or (5671 if self._tls else 5672)
        self._address = f"{url.host}:{self._port}"
        self._loop = asyncio.get_running_loop()
        # At asyncio's default of 64 KiB, reading pauses and resumes for every frame of a large message.
        self._reader = _CountingReader(limit=MAX_MESSAGE_BYTES)
        self._transport: asyncio.Transport | None = None
        # Time is counted in polls, so a pause of this process is not attributed to the connection.
        self._idle_polls_by_call: dict[asyncio.Timeout, int] = {}
        self._idle_polls = self._received_bytes = self._unsent_bytes = 0
        self._has_progressed = self.has_failed = False
        self._abort_reason: str | None = None
        self._alarm: str | None = None
        self._poll_timer = self._loop.call_later(IDLE_TIMEOUT_SECONDS / _POLLS_PER_TIMEOUT, self._check_progress)

    async def create(self, url: URL, **_: Any) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        self._transport, protocol = await self._loop.create_connection(
            lambda: asyncio.StreamReaderProtocol(self._reader), url.raw_host or "", self._port, ssl=self._tls
        )
        return self._reader, asyncio.StreamWriter(self._transport, protocol, self._reader, self._loop)

    async def call_with_idle_timeout[T](self, call: Awaitable[T]) -> T:
        """Await one broker `call`, and translate any failure into `BrokerError`."""
        try:
            async with asyncio.timeout(0 if self._abort_reason else None) as timeout:
                self._idle_polls_by_call[timeout] = 0
                try:
                    return await call
                finally:
                    del self._idle_polls_by_call[timeout]
        except asyncio.CancelledError:
            # aiormq also cancels calls to signal a closed connection.
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            raise self.record_failure(CLOSED_REASON) from None
        except Exception as error:
            # When a connection ends without a reason, aiormq fails its calls with `Exception` itself.
            raise self.record_failure(str(error) or CLOSED_REASON) from error

    def record_progress(self) -> None:
        """Record progress of fewer than `_MIN_PROGRESS_BYTES`, such as a confirm."""
        self._has_progressed = True

    def set_alarm_reason(self, reason: str | None) -> None:
        """Record why the broker blocks this connection, or None once it no longer does."""
        self._alarm = None if reason is None else f"the broker has blocked publishing: {reason!r}"
        ALARM_LISTENER.get()(self._alarm and f"{self._address}: {self._alarm}")

    def record_failure(self, reason: str) -> BrokerError:
        """Mark the socket as failed, and return the error to raise."""
        self.has_failed = True
        return BrokerError(f"{self._address}: {self._alarm or self._abort_reason or reason}")

    def close(self) -> None:
        """Stop polling, and abort the transport."""
        self._poll_timer.cancel()
        if self._transport is not None:
            self._transport.abort()

    def _check_progress(self) -> None:
        received, unsent = self._reader.received_bytes - self._received_bytes, self._count_unsent_bytes()
        is_active = self._has_progressed or received + abs(unsent - self._unsent_bytes) > _MIN_PROGRESS_BYTES
        self._received_bytes, self._unsent_bytes, self._has_progressed = self._reader.received_bytes, unsent, False
        self._idle_polls = 0 if is_active or received else self._idle_polls + 1
        for call, polls in self._idle_polls_by_call.items():
            self._idle_polls_by_call[call] = 0 if is_active else polls + 1
        if self._idle_polls >= _POLLS_PER_TIMEOUT:
            self._abort(f"the connection was idle for {IDLE_TIMEOUT_SECONDS:g} s; the network or the broker is down")
        elif max(self._idle_polls_by_call.values(), default=0) > _POLLS_PER_TIMEOUT:
            self._abort(f"the connection works, but the broker sent no reply in {IDLE_TIMEOUT_SECONDS:g} s")
        else:
            self._poll_timer = self._loop.call_later(IDLE_TIMEOUT_SECONDS / _POLLS_PER_TIMEOUT, self._check_progress)

    def _count_unsent_bytes(self) -> int:
        """Count the bytes in the kernel's send queue that the peer has not acknowledged."""
        if self._transport is None or self._transport.is_closing():
            return 0
        descriptor = self._transport.get_extra_info("socket").fileno()
        return int(struct.unpack("i", fcntl.ioctl(descriptor, termios.TIOCOUTQ, bytes(4)))[0])

    def _abort(self, reason: str) -> None:
        self._abort_reason = reason
        self.close()
        for call in self._idle_polls_by_call:
            if not call.expired():
                call.reschedule(0)
