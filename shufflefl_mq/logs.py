"""structlog on top of the standard library's logging, so that a host program keeps control of the output."""

import logging
import sys

import structlog
from structlog.typing import EventDict, Processor


def get_logger(name: str) -> structlog.stdlib.BoundLogger:
    """Return a structured logger that writes through the standard logger `name`."""
    return structlog.stdlib.BoundLogger(logging.getLogger(name), [_wrap_event], {})


def log_to_stderr(level: int) -> None:
    """Log to stderr: as text on a terminal, and otherwise as one JSON object per line."""
    renderer = structlog.dev.ConsoleRenderer() if sys.stderr.isatty() else structlog.processors.JSONRenderer()
    processors: list[Processor] = [
        _restore_fields,
        structlog.stdlib.add_log_level,
        structlog.processors.TimeStamper(fmt="iso"),
        structlog.stdlib.ProcessorFormatter.remove_processors_meta,
        structlog.processors.format_exc_info,
    ]
    handler = logging.StreamHandler()
    handler.setFormatter(structlog.stdlib.ProcessorFormatter(processors=[*processors, renderer]))
    logging.basicConfig(level=level, handlers=[handler], force=True)
    # The roles report a lost broker once, with its cause; these libraries would add a traceback for each retry.
    for library in ("aiormq", "aio_pika"):
        logging.getLogger(library).setLevel(logging.CRITICAL)


class _Event(dict[str, object]):
    """An event's fields, which read as one line under a host program's own formatter."""

    def __str__(self) -> str:
        fields = (f"{key}={value!r}" for key, value in self.items() if key != "event")
        return " ".join([str(self["event"]), *fields])


def _wrap_event(_logger: object, _method: str, event: EventDict) -> tuple[tuple[_Event], dict[str, object]]:
    return (_Event(event),), {}


def _restore_fields(_logger: object, _method: str, event: EventDict) -> EventDict:
    message = event["_record"].msg
    return {**event, **message} if isinstance(message, _Event) else event
