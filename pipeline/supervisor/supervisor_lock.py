"""The lock that a supervisor holds in the state folder, so that no other uses its sockets and scratch files."""

import contextlib
import fcntl
import hashlib
import itertools
import os
import shutil
import socket
from collections.abc import Iterator
from pathlib import Path

import psutil
from msgspec import Struct

from pipeline.core.errors import SetupError
from pipeline.core.sockets import SERVER_FOLDER
from pipeline.core.stage_discovery import LOCK_FILE
from pipeline.index.folders import is_at, reopen
from pipeline.supervisor import listeners

WORKER_FOLDERS = "seats"
"""In the state folder. Each `pipeline worker` has a folder in it, with a lock of its own."""

_NETWORK_FILE_SYSTEMS = ("nfs", "cifs", "smb", "afpfs", "9p", "ceph", "lustre", "gpfs", "fuse.sshfs", "fuse.gluster")


class SupervisorLock(Struct, frozen=True):
    """Whoever takes the lock next knows that its last holder is gone."""

    name: str
    folder: Path
    state: Path
    descriptor: int

    @property
    def scratch(self) -> Path:
        return self.folder / "passing"

    def repair(self, *, all_sockets: bool = True) -> list[str]:
        """Makes its lock file and its sockets again if they were removed. Returns what to tell the operator."""
        path, news = self.folder / LOCK_FILE, []
        if not is_at(path, os.fstat(self.descriptor)):
            reopen(path, self.descriptor, self._lock_again)
            _write_pid(self.state, self.descriptor)
            news.append(f"{path} was removed or replaced, and is made again")
        return news + listeners.repair_sockets(None if all_sockets else self.folder)

    def _lock_again(self) -> int:
        self.state.mkdir(0o700, parents=True, exist_ok=True)
        descriptor = _open_lock(self.folder)
        if not _flock(descriptor):
            os.close(descriptor)
            raise SetupError(f"{self.folder / LOCK_FILE} was removed, and another process has taken its place.")
        return descriptor


@contextlib.contextmanager
def lock_for_server(state: Path) -> Iterator[SupervisorLock]:
    """Raises SetupError if another server has it."""
    with _try_to_lock(state, state) as lock:
        if lock is None:
            pid = (state / LOCK_FILE).read_bytes().decode(errors="replace").strip()
            raise SetupError(f"{state} is in use by another server (pid {pid}); stop it, or set another `state`.")
        yield lock


@contextlib.contextmanager
def view_of_server_lock(state: Path) -> Iterator[SupervisorLock]:
    """The lock that another process holds, for workers that it is to vouch for."""
    with open(state / LOCK_FILE, "rb") as file:
        yield SupervisorLock(_name_of(file.fileno()), state, state, file.fileno())


@contextlib.contextmanager
def lock_for_worker(state: Path, stage: str) -> Iterator[SupervisorLock]:
    """Takes the first of the stage's locks that is free."""
    for number in itertools.count(1):
        with _try_to_lock(state, state / WORKER_FOLDERS / f"{stage}.{number}") as lock:
            if lock is not None:
                yield lock
                return


@contextlib.contextmanager
def _try_to_lock(state: Path, folder: Path) -> Iterator[SupervisorLock | None]:
    try:
        _make_private(state)
        descriptor = _open_lock(folder)
    except OSError as error:
        raise SetupError(
            f"cannot use {state} for the state ({error.strerror}); set `state` to another folder."
        ) from None
    # The second opening keeps the file's number, and so the lock's name, from going to another after a `repair`.
    with open(descriptor, "rb"), open(folder / LOCK_FILE, "rb"):
        lock = SupervisorLock(_name_of(descriptor), folder, state, descriptor) if _flock(descriptor) else None
        if lock is not None:
            shutil.rmtree(lock.scratch, ignore_errors=True)
            _write_pid(state, descriptor)
        yield lock


def _open_lock(folder: Path) -> int:
    folder.mkdir(0o700, parents=True, exist_ok=True)
    return os.open(folder / LOCK_FILE, os.O_RDWR | os.O_CREAT, 0o600)


def _flock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _write_pid(state: Path, descriptor: int) -> None:
    with contextlib.suppress(OSError):  # On a full disk the server must still start, to sweep.
        os.pwrite(descriptor, f"{os.getpid():<12}".encode(), 0)
        (state / ".gitignore").touch(0o600)
        (state / ".gitignore").write_text("*\n")


def _name_of(descriptor: int) -> str:
    """The same wherever this kernel has the same file, as in another container, and nowhere else."""
    try:
        kernel = Path("/proc/sys/kernel/random/boot_id").read_text()
    except OSError:
        kernel = f"{socket.gethostname()} {psutil.boot_time()}"
    status = os.fstat(descriptor)
    return hashlib.sha256(f"{kernel} {status.st_dev} {status.st_ino}".encode()).hexdigest()[:16]


def _make_private(state: Path) -> None:
    state.mkdir(0o700, parents=True, exist_ok=True)
    names = {name for name in os.listdir(state) if name != "lost+found" and not name.startswith(".")}
    if names and not names & {LOCK_FILE, WORKER_FOLDERS, SERVER_FOLDER, "index.db"}:
        raise SetupError(f"{state} holds other files, such as {min(names)}; set `state` to a folder of its own.")
    with contextlib.suppress(PermissionError):  # A mounted volume may be another's. The files in it are private too.
        state.chmod(0o700)


def network_file_system(state: Path) -> str | None:
    path = state.resolve()
    mounts = [mount for mount in psutil.disk_partitions(all=True) if path.is_relative_to(mount.mountpoint)]
    kind = max(mounts, key=lambda mount: len(mount.mountpoint)).fstype if mounts else ""
    return kind if kind.startswith(_NETWORK_FILE_SYSTEMS) else None
