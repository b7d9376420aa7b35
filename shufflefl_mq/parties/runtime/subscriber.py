"""Reading the newest model from the stream, without downloading missed ones."""

from collections.abc import Callable

from shufflefl_mq.protocol.messages import models
from shufflefl_mq.protocol.messages.framing import MessageRejectedError
from shufflefl_mq.protocol.messages.models import GlobalModel, ModelAssembler, ModelChunk, ModelHeader
from shufflefl_mq.protocol.run import Run
from shufflefl_mq.transport.interface import ModelSource, StreamReader, suppress_timeout

_MAX_REWIND_COUNT = 64
_INITIAL_TIMEOUT_SECONDS, _MAX_TIMEOUT_SECONDS = 2.0, 30.0


class ModelSubscriber:
    """Delivers the verified models of one connection, each newer than the last."""

    def __init__(self, connection: ModelSource, run: Run, on_reject: Callable[[str], None]) -> None:
        self._connection, self._run, self._on_reject = connection, run, on_reject
        self._reader: StreamReader | None = None
        self._version = self._last_rejected_offset = -1
        self.received_bytes = 0

    async def receive_header(self) -> ModelHeader:
        """Wait for the header of a newer model."""
        while (header := (await self._receive_chunk())[1].header).version <= self._version:
            pass
        self._version = header.version
        return header

    async def receive_model(self) -> GlobalModel:
        """Wait until there is a newer model, and return the newest."""
        while (model := await self.poll_model()) is None:
            if model := await self._download_model(*await self._receive_chunk()):
                return model
        return model

    async def poll_model(self) -> GlobalModel | None:
        """Return the newest model, or None if it was already returned."""
        if self._reader is not None and not self._reader.has_unread:
            return None
        await self.unsubscribe()
        if model := await self._download_model(*await self._receive_chunk()):
            # A reader that did not have to wait is slower than the rounds: later models would be unused.
            await self.unsubscribe()
        return model

    async def fetch_latest_header(self) -> ModelHeader:
        """Return the newest model's header, and unsubscribe."""
        await self.unsubscribe()
        _, chunk = await self._receive_chunk()
        await self.unsubscribe()
        return chunk.header

    async def find_latest_header(self, timeout_seconds: float) -> ModelHeader | None:
        """Return the header at the stream's end, or None if no valid chunk arrives within `timeout_seconds`."""
        try:
            entry = await self._read_stream_end(timeout_seconds)
            return None if entry is None else models.verify_model_chunk(entry[1], self._run).header
        except MessageRejectedError:
            return None
        finally:
            await self.unsubscribe()

    async def unsubscribe(self) -> None:
        """Close the stream reader. The next read starts at the stream's end."""
        if self._reader is not None:
            reader, self._reader = self._reader, None
            await reader.close()

    async def _download_model(self, offset: int, chunk: ModelChunk) -> GlobalModel | None:
        if chunk.header.version <= self._version:
            return None
        assembler, start, rewinds_left = ModelAssembler(chunk, self._run), offset, _MAX_REWIND_COUNT
        first_version = chunk.header.version
        while True:
            if chunk.header.version > assembler.header.version:
                self._on_download_restart(chunk.header.version - first_version)
                assembler, start, rewinds_left = ModelAssembler(chunk, self._run), offset, _MAX_REWIND_COUNT
            if chunk.header == assembler.header:
                try:
                    if model := assembler.add_chunk(chunk):
                        self._version = model.header.version
                        return model
                except MessageRejectedError as rejection:
                    self._on_reject(rejection.reason)
                # Offsets have gaps, so rewind to the previous model's empty last chunk, and repeat if necessary.
                # If retention has removed that chunk, reading continues when no rewinds are left.
                rewinds_left = rewinds_left - 1 if chunk.chunk_index and start else 0
                if rewinds_left > 0:
                    await self._subscribe(start := max(0, start - chunk.chunk_index - 1))
            offset, chunk = await self._receive_chunk()

    async def _subscribe(self, offset: int | None) -> StreamReader:
        await self.unsubscribe()
        self._reader = await self._connection.read_models(offset)
        return self._reader

    async def _read_stream_end(self, timeout_seconds: float) -> tuple[int, bytes] | None:
        reader = await self._subscribe(None)
        async with suppress_timeout(timeout_seconds):
            return await reader.read_next()
        # On a slow connection the message is still in transit, and a new reader would download it again.
        await reader.wait_for_deliveries()
        return await reader.read_next() if reader.has_unread else None

    async def _read_last_message(self) -> tuple[int, bytes]:
        """Retry, because RabbitMQ skips a stream's first message if a reader attaches while it is written."""
        timeout_seconds = _INITIAL_TIMEOUT_SECONDS
        while (entry := await self._read_stream_end(timeout_seconds)) is None:
            if timeout_seconds > _INITIAL_TIMEOUT_SECONDS:
                self._on_empty_stream()
            timeout_seconds = min(2 * timeout_seconds, _MAX_TIMEOUT_SECONDS)
        return entry

    def _on_download_restart(self, version_count: int) -> None:
        """Handle a download that restarts because the stream no longer has the rest of its model."""

    def _on_empty_stream(self) -> None:
        """Handle a poll that finds the stream empty."""

    async def _receive_chunk(self) -> tuple[int, ModelChunk]:
        rewinds_left, start = (0 if self._reader else _MAX_REWIND_COUNT), None
        while True:
            offset, message = await (self._reader.read_next() if self._reader else self._read_last_message())
            self.received_bytes += len(message)
            try:
                return offset, models.verify_model_chunk(message, self._run)
            except MessageRejectedError as rejection:
                if offset > self._last_rejected_offset:
                    self._last_rejected_offset = offset
                    self._on_reject(rejection.reason)
            # A forged message at the stream's end must not hide the model before it.
            start = (offset if start is None else start) - 1
            if rewinds_left and start >= 0:
                rewinds_left -= 1
                await self._subscribe(start)
