"""Runs supervisord so that it drops log output, instead of exiting, when it cannot write a log file."""

from contextlib import suppress
from pathlib import Path

from supervisor import loggers, supervisord  # type: ignore[import-untyped]

_emit_record = loggers.RotatingFileHandler.emit


def _emit_or_drop_record(handler: loggers.RotatingFileHandler, record: loggers.LogRecord) -> None:
    with suppress(OSError):
        if handler.stream.closed:  # A rotation failed between closing one file and opening the next.
            handler.stream = Path(handler.baseFilename).open("ab")  # noqa: SIM115
        _emit_record(handler, record)


loggers.RotatingFileHandler.emit = _emit_or_drop_record
# The default prints a traceback for each record to standard error, which is a file on the same disk.
loggers.Handler.handleError = lambda _handler: None
supervisord.main()
