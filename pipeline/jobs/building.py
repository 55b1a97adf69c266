"""Turns a submission into the job that the index stores. Every way in builds its jobs here."""

from msgspec import Raw

from pipeline.core.config import Config
from pipeline.core.encoded_values import JSON, MSGPACK, tagged
from pipeline.core.jobs import NewJob, Options
from pipeline.core.teams import Team
from pipeline.jobs.refusals import Problem, quoted
from pipeline.jobs.submission import Submission

_WAITING_PRIORITY = 1


def build_job(
    submission: Submission,
    config: Config,
    *,
    waits: bool = False,
    key: str | None = None,
    fingerprint: bytes | None = None,
    paths_as_text: bool = False,
    team: Team | None = None,
    trace: bytes = b"",
    is_of_file: bool = False,
) -> NewJob:
    """Fills in the defaults, and raises `Problem` for a job that the settings forbid. It does no I/O.

    A caller who `waits` takes the result from its reply. Its job goes before others, and with no idempotency `key` to
    ask for it again, a success is kept only briefly.
    """
    if len(submission.inputs) > config.limits.queued:
        raise Problem(413, f"The job has more inputs than limits.queued, which is {config.limits.queued}; split it.")
    if team is not None and team.queued is not None and len(submission.inputs) > team.queued:
        raise Problem(413, f"The job has more inputs than teams.{team.name}.queued, which is {team.queued}; split it.")
    tag, inputs, files = MSGPACK if submission.msgpack else JSON, [], []
    for given in submission.inputs:
        if isinstance(given, Raw):
            inputs.append(tagged(tag, given))
        else:
            inputs.append(given.file.as_input(as_text=paths_as_text))
            files.append(given.file)
    options = None
    if files or submission.params or submission.function or submission.webhook or trace or is_of_file:
        webhook = allowed_url(submission.webhook, config) if submission.webhook else ""
        names = [None if isinstance(given, Raw) else given.name for given in submission.inputs] if files else None
        options = Options(
            submission.params,
            submission.function or "",
            webhook,
            names,
            files,
            submission.webhook_format,
            trace,
            is_of_file,
        )
    priority = submission.priority
    if priority is None:
        priority = _WAITING_PRIORITY if waits else 0
    timeout = submission.queue_timeout or config.queue_timeout
    return NewJob(
        inputs, priority, timeout, waits and key is None, key, fingerprint, options, team, submission.metadata
    )


def allowed_url(text: str, config: Config) -> str:
    """The URL as the sender will read it: with one parser, no spelling can pass for one host and reach another."""
    import httpx

    try:
        url = httpx.URL(text)
        usual = {"http": 80, "https": 443}[url.scheme]
        host, port = url.raw_host.decode(), usual if url.port is None else url.port
    except (httpx.InvalidURL, KeyError, ValueError):
        host, port = "", 0
    if not host or not 0 < port < 65536:
        raise Problem(422, f"`webhook` must be a URL that starts with http:// or https://, not {quoted(text)}.")
    host = f"[{host}]" if ":" in host else host
    if host not in config.webhook_hosts and f"{host}:{port}" not in config.webhook_hosts:
        raise Problem(
            422, f"`webhook` names {quoted(f'{host}:{port}')}, which is not among the server's webhook_hosts."
        )
    return str(url)
