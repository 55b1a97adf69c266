"""Installs the peers into a venv of their own, on first use and whenever the pins change."""

import functools
import subprocess
import sys
import venv
from importlib import metadata
from pathlib import Path

from benchmarks.places import PEERS_VENV

REQUIREMENTS = Path(__file__).with_name("requirements.txt")
SAME_AS_OURS = ("huggingface-hub", "msgspec", "numpy", "onnxruntime", "tokenizers")


def pins() -> list[str]:
    listed = [line for line in REQUIREMENTS.read_text().splitlines() if line and not line.startswith("#")]
    return listed + [f"{name}=={metadata.version(name)}" for name in SAME_AS_OURS]


@functools.cache
def peers_python() -> Path:
    python = PEERS_VENV / "bin" / "python"
    stamp = PEERS_VENV / "installed.txt"
    wanted = "\n".join([sys.version, *pins()])
    if not (python.exists() and stamp.exists() and stamp.read_text() == wanted):
        print("Installing the peers into benchmarks/.peers", file=sys.stderr)
        venv.create(PEERS_VENV, clear=True, symlinks=True, with_pip=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", *pins()], check=True)
        stamp.write_text(wanted)
    return python
