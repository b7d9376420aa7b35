"""The wire format of every message, as docs/wire-format.md specifies it."""
