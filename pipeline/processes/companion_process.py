"""The process that commits and claims for one worker, as the supervisor starts it when that worker asks."""

import os
import socket

from pipeline.core.child_protocol.events import Notice
from pipeline.core.child_protocol.link import Link
from pipeline.core.child_protocol.specs import WorkerSpec
from pipeline.core.errors import PipelineError
from pipeline.index import process_locks
from pipeline.processes.open_index import open_index
from pipeline.remote.gateway.companion import WorkerSocket, serve


def main() -> None:
    link = Link()
    spec = link.spec(WorkerSpec)
    process_locks.use_name(spec.name)
    try:
        with socket.socket(fileno=spec.companion) as inherited:  # Its number may be higher than `select` takes.
            connection = WorkerSocket(inherited.dup(), link.shared_status)
        serve(spec, open_index(spec.config), connection, lambda text: link.send(Notice(text)))
    except PipelineError as error:
        link.quit(f"stopped with an error: {error}", error=str(error))
    os._exit(0)
