"""One isolated virtual environment per peer framework, under `.peers/`."""

import subprocess
import sys
from pathlib import Path

from benchmarks.speed.commands import ROOT

PEERS = ROOT / ".peers"

# The newest Python that each peer supports. uv finds that interpreter, or downloads it.
_PYTHON_VERSIONS = {"flower": "3.15", "pfl": "3.12", "pfl-gpu": "3.12"}


def install_peer(peer: str) -> str:
    """Return the peer's interpreter. Install the peer first if it is missing or its requirements have changed."""
    directory = PEERS / peer
    python, stamp_file = str(directory / "bin" / "python"), directory / "installed.txt"
    requirements = Path(__file__).with_name("requirements") / f"{peer}.txt"
    expected = f"{_PYTHON_VERSIONS[peer]}\n{requirements.read_text()}"
    if not stamp_file.exists() or stamp_file.read_text() != expected:
        print(f"installing {peer} in {directory}", file=sys.stderr)
        for arguments in (
            ["venv", "--clear", "--no-project", "--python", _PYTHON_VERSIONS[peer], directory],
            ["pip", "install", "--compile-bytecode", "--python", python, "--requirement", requirements],
        ):
            subprocess.run([sys.executable, "-m", "uv", "--quiet", *map(str, arguments)], check=True)
        stamp_file.write_text(expected)
    return python
