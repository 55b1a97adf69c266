"""Reads Linux's control groups, which hold a container's limits."""

import contextlib
import re
from pathlib import Path

ROOT = Path("/sys/fs/cgroup")


def own_groups(root: Path) -> list[Path]:
    """This process's group in version 2, and those above it, whose limits hold too."""
    own = root / "".join(re.findall(r"^0::/(.*)$", read(Path("/proc/self/cgroup")), re.MULTILINE))
    return [folder for folder in (own, *own.parents) if folder.is_relative_to(root)]


def read(path: Path) -> str:
    """Empty where the system has no such file."""
    with contextlib.suppress(OSError):
        return path.read_text()
    return ""
