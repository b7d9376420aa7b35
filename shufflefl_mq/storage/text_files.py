"""Bounded reading of user-edited text files, and durable writing."""

import os
import re
import tomllib
import unicodedata
from pathlib import Path
from typing import Any

from shufflefl_mq.errors import UserError
from shufflefl_mq.storage.disk import sync_path

MAX_TOML_BYTES = 1 << 20
_MAX_KEY_PARTS = 100
_MAX_DEPTH = 16
_KEY_PART = r"""(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')"""
_DEEP_KEY = re.compile(rf"(?:\.[ \t]*+{_KEY_PART}[ \t]*+){{{_MAX_KEY_PARTS}}}")


def read_text(path: Path, max_bytes: int) -> str:
    """Read a UTF-8 file of at most `max_bytes` characters, or raise `UserError`."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(max_bytes + 1)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text; save it again as UTF-8") from None
    except ValueError:
        raise UserError(f"cannot read {str(path)!r}: no file can have that name") from None
    if len(text) > max_bytes:
        raise UserError(f"{path} is longer than the limit of {max_bytes / 2**20:g} MiB")
    return text


def read_toml(path: Path) -> dict[str, Any]:
    """Parse a TOML file of bounded size and depth, or raise `UserError`."""
    text = read_text(path, MAX_TOML_BYTES)
    if _DEEP_KEY.search(text):  # The parser's time and memory are quadratic in a dotted key's depth.
        raise UserError(f"{path} has a key of more than {_MAX_KEY_PARTS} parts; keys cannot nest so deeply")
    try:
        values = tomllib.loads(text)
        _check_depth(values)
    except RecursionError:
        raise UserError(f"{path} nests its values too deeply") from None
    except ValueError as error:
        # A word processor's quotes and spaces look like the ASCII ones.
        character = error.doc[error.pos : error.pos + 1] if isinstance(error, tomllib.TOMLDecodeError) else ""
        cause = "" if character.isascii() else f", at a {unicodedata.name(character, 'non-ASCII character')}"
        hint = 'A line reads key = 1.5, key = [1, 2] or key = "text"'
        raise UserError(f"{path} is not valid TOML: {error}{cause}. {hint}") from None
    return values


def _check_depth(value: object, depth: int = 0) -> None:
    """The parser builds tables of any depth from dotted keys, and their readers recurse."""
    if depth > _MAX_DEPTH:
        raise RecursionError
    if isinstance(value, dict | list):
        for child in value.values() if isinstance(value, dict) else value:
            _check_depth(child, depth + 1)


def write_secret(path: Path, content: bytes) -> None:
    """Write durably to a file that only its owner can read, from its creation on."""
    write_durably(path, content, mode=0o600)


def write_durably(path: Path, content: bytes, *, mode: int = 0o666) -> None:
    """Replace `path` atomically, and sync the file, its directory and the entry of each directory created."""
    new_directories = [directory for directory in path.parents if not directory.exists()]
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    (temporary_path := path.with_name(f".{path.name}.new")).unlink(missing_ok=True)
    with open(temporary_path, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    temporary_path.replace(path)
    for entry in (path, *new_directories):
        sync_path(entry.parent)
