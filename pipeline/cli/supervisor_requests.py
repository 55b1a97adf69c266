"""Finds the supervisors that run from a folder, and asks them to bring in other code."""

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path

import click
from msgspec.structs import replace

from pipeline.core.errors import PipelineError
from pipeline.core.settings.load import state_of
from pipeline.core.stage_discovery import LINK_FILE, Folder
from pipeline.supervisor.reload.control_socket import RELOAD_SOCKET, Request, ask_supervisor
from pipeline.supervisor.reporting.log import harmless_lines
from pipeline.supervisor.supervisor_lock import WORKER_FOLDERS

together_option = click.option(
    "--together", is_flag=True, help="Let no input pass stages of two versions. New inputs wait meanwhile."
)


def running_state(top: Folder) -> Path:
    """A server that was started through a link may keep its state in the folder to which that led then."""
    state = state_of(top)
    if top.link and state.is_relative_to(top.root) and not (state / RELOAD_SOCKET).exists():
        for note in Path(top.root).parent.glob(f"*/{state.relative_to(top.root) / LINK_FILE}"):
            with contextlib.suppress(OSError):
                if os.fsdecode(note.read_bytes()) == top.link and note.with_name(RELOAD_SOCKET).exists():
                    return note.parent
    return state


def ask_all(top: Folder, folders: Iterable[Folder], request: Request) -> None:
    """The server goes first, and then each `pipeline worker` that shares its state folder."""
    state, has_answered = running_state(top), False
    sockets = [state / RELOAD_SOCKET]
    for folder in folders:
        sockets += sorted((state_of(folder) if folder.top else state).glob(f"{WORKER_FOLDERS}/*/{RELOAD_SOCKET}"))
    for socket in sockets:
        if (reply := ask_supervisor(socket, request)) is None:
            if request.together:
                raise PipelineError(f"--together is for the server, and none runs with its state in {state}.")
            continue
        request = replace(request, together=False)  # The server has barred the old versions.
        if not reply.is_done:
            click.echo("".join(f"{line}\n" for line in harmless_lines(reply.output)), err=True, nl=False)
            text = ("; " if not top.stages else " ").join(harmless_lines(reply.text))
            opening = f"the stages may now differ, since in {socket.parent.name} " * has_answered
            raise PipelineError(opening + text)
        if reply.text:
            click.echo(reply.text)
            has_answered = True
    if not has_answered:
        raise PipelineError(
            f"no such workers are running from {top.root}, with their state in {state}. "
            "For a remote worker, run this on its machine, in its folder."
        )
