"""Installs the peers into a venv of their own, on first use and whenever the pins change."""

import functools
import subprocess
import sys
import venv
from importlib import metadata
from pathlib import Path

from benchmarks.places import PEERS_VENV

SAME_AS_OURS = {
    "requirements": ("huggingface-hub", "msgspec", "numpy", "onnxruntime", "tokenizers"),
    "infinity": ("onnxruntime",),
}


def pins(name: str = "requirements") -> list[str]:
    lines = Path(__file__).with_name(f"{name}.txt").read_text().splitlines()
    listed = [line for line in lines if line and not line.startswith("#")]
    return listed + [f"{package}=={metadata.version(package)}" for package in SAME_AS_OURS.get(name, ())]


@functools.cache
def peers_python(name: str = "requirements") -> Path:
    """`name` is that of a list of requirements in this folder. Their libraries conflict, so each gets a venv."""
    folder = PEERS_VENV if name == "requirements" else PEERS_VENV.with_name(name)
    python, stamp, wanted = folder / "bin" / "python", folder / "installed.txt", pins(name)
    if not (python.exists() and stamp.exists() and stamp.read_text() == "\n".join([sys.version, *wanted])):
        print("Installing the peers into benchmarks/.peers", file=sys.stderr)
        venv.create(folder, clear=True, symlinks=True, with_pip=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", *wanted], check=True)
        stamp.write_text("\n".join([sys.version, *wanted]))
    return python
