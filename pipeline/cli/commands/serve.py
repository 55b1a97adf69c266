"""`pipeline serve`."""

import shlex
import socket
from pathlib import Path

import click

from pipeline.cli.running import HTTP_MODULE, WORKER_MODULE, log_for, read_folder, supervise
from pipeline.core.config import Config
from pipeline.core.link import Ready
from pipeline.core.sockets import OWNER_SOCKET
from pipeline.supervisor import premises
from pipeline.supervisor.crew import Crew, Plan, profiles_of
from pipeline.supervisor.log import OWN


@click.command(epilog="Example: pipeline serve my-model --port 9000")
@click.argument("path", metavar="[FOLDER]", default=".", type=click.Path(path_type=Path))
@click.option("--host", help="The address to listen on. The default is 127.0.0.1.")
@click.option("--port", metavar="INTEGER", help="The default is 8080, and 0 takes any free port.")
@click.option("--cancel-unfinished", is_flag=True, help="Cancel the jobs that the last server left unfinished.")
def serve(path: Path, host: str | None, port: str | None, cancel_unfinished: bool) -> None:
    """Serve the predictors in FOLDER over HTTP, until Ctrl-C or SIGTERM."""
    folder, config = read_folder(path, {"host": host, "port": port})
    state = Path(config.state)
    premises.allow_many_descriptors()
    with (
        premises.hold_state(state),
        premises.listen(config.host, config.port) as listener,
        premises.listen_locally(state / OWNER_SOCKET) as owner,
    ):
        crew = Crew(Plan(folder, config, WORKER_MODULE, HTTP_MODULE, listener, owner), profiles_of(folder, config))
        log, url = log_for(crew), _url(listener, config)
        if kind := premises.network_file_system(state):
            log.write(
                OWN, f"notice: {state} is on {kind}, where SQLite's WAL can lose jobs; set `state` to a local disk"
            )
        log.write(OWN, f"starting {' -> '.join(config.stages)} at {url}")

        def announce() -> None:
            first = crew.workers[0].first_ready
            log.write(OWN, f"ready at {url}; try it with")
            log.write(OWN, "  " + _curl_line(url, config, first or Ready()))

        supervise(crew, log, announce, cancel_unfinished=cancel_unfinished)
        log.write(OWN, "stopped")


def _url(listener: socket.socket, config: Config) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://{f'[{host}]' if ':' in host else host}:{port}{config.root_path}"


def _curl_line(url: str, config: Config, first: Ready) -> str:
    body = "-d " + shlex.quote('{"inputs": [' + (first.sample or '"your input"') + "]}")
    if first.sample_file:
        body = "-F " + shlex.quote(f'inputs=@"{first.sample_file}"')
    key = ' -H "Authorization: Bearer $API_KEY"' if config.api_keys else ""
    return f"curl {shlex.quote(url + '/predict')}{key} {body}"
