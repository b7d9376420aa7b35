"""A cache of measurements, which lets an interrupted benchmark resume."""

import json
import sys
from collections.abc import Callable
from pathlib import Path


class ResultCache:
    """A JSON Lines file with one entry per completed measurement."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._entries = list(map(json.loads, path.read_text().splitlines())) if path.exists() else []

    def get_or_measure(self, measure: Callable[[], dict], **keys) -> dict:
        """Return the scores stored for `keys`. On a cache miss, call `measure` and append its result."""
        keys = json.loads(json.dumps(keys))
        for entry in self._entries:
            if entry["keys"] == keys:
                return entry["scores"]
        line = json.dumps({"keys": keys, "scores": measure()})
        with self._path.open("a") as file:
            print(line, file=file)
        print(line, file=sys.stderr)
        self._entries.append(json.loads(line))
        return self._entries[-1]["scores"]
