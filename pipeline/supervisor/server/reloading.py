"""What `pipeline reload` does to a server: it brings in the teams, the list of pipelines, and changed code.

The settings take effect at once. So no request waits for another, and a model that loads slowly holds up no new key.
"""

from collections.abc import Callable, Mapping
from typing import TypeAlias

from msgspec import Struct

from pipeline.core.config import Config
from pipeline.core.errors import SetupError
from pipeline.core.stage_discovery import Folder
from pipeline.supervisor.reload.control_socket import STOPPED_EARLY, Replier, Reply, Request
from pipeline.supervisor.reload.reloader import Reloader
from pipeline.supervisor.reporting.log import OWN, Log
from pipeline.supervisor.server.pipeline_run import PipelineRun

_Outcome: TypeAlias = Callable[[], Reply | None]
"""Gives None until there is one."""


class Settings(Struct, frozen=True):
    config: Config
    pipelines: Mapping[str, tuple[Folder, Config]]
    hint: str = ""
    """What has changed in the file, and takes a restart."""

    def lists(self, run: PipelineRun) -> bool:
        folder, _ = self.pipelines.get(run.folder.name) or (None, None)
        return folder is not None and (folder.root == run.folder.root or "" != folder.link == run.folder.link)


SettingsReader: TypeAlias = Callable[[Settings, str | None], Settings]
"""Reads the teams again, and one pipeline's settings, or with None the whole list. Raises SetupError."""


class ServerReloader:
    def __init__(self, settings: Settings, read: SettingsReader, runs: Mapping[str, PipelineRun], log: Log) -> None:
        self.settings = settings
        self._read = read
        self._runs = runs
        self._log = log
        self._pending: list[tuple[list[_Outcome], Replier]] = []

    def request(self, request: Request, replier: Replier) -> None:
        before, named = self.settings, request.pipeline
        if request.action == "rollback":
            self._roll_back(named or "", request, replier)
            return
        try:
            if named is not None and named not in before.pipelines:
                raise SetupError(f"{named!a} is not served yet; `pipeline reload` with no --pipeline adds it.")
            self.settings = settings = self._read(before, named)
        except SetupError as error:
            self._log.write(OWN, text := f"nothing was reloaded: {error}", is_notice=True)
            replier(Reply(False, text))
            return
        outcomes = [self._removed(run) for run in self._runs.values() if not settings.lists(run)]
        for name in settings.pipelines if named is None else [named]:
            outcomes += self._bring_in(name, request)
        if settings.config.teams != before.config.teams:
            self._log.write(OWN, "reloaded the teams")
        if settings.config.teams or before.config.teams:
            outcomes.insert(0, lambda: Reply(True, "reloaded the teams"))
        if settings.hint or (named is None and not outcomes):
            outcomes.append(lambda: Reply(True, settings.hint or "no pipeline's code has changed"))
        self._pending.append((outcomes, replier))

    def turn(self) -> None:
        """Call it while the HTTP process goes by the present settings."""
        for pending in list(self._pending):
            outcomes, replier = pending
            replies = [reply for outcome in outcomes if (reply := outcome())]
            if len(replies) == len(outcomes):
                self._pending.remove(pending)
                text = "\n".join(reply.text for reply in replies if reply.text)
                replier(
                    Reply(all(reply.is_done for reply in replies), text, "".join(reply.output for reply in replies))
                )

    def close(self) -> None:
        for _, replier in self._pending:
            replier(STOPPED_EARLY)

    def _roll_back(self, name: str, request: Request, replier: Replier) -> None:
        if (run := self._runs.get(name)) is None or run.workers is None or run.is_leaving:
            replier(Reply(False, f"nothing was rolled back: {name or 'the pipeline'} is not being served."))
        else:
            self._pending.append((self._ask(run.workers.reloader, name, request), replier))

    def _ask(self, reloader: Reloader, name: str, request: Request) -> list[_Outcome]:
        replies: list[Reply] = []
        reloader.request(request, replies.append)
        return [lambda: _of_pipeline(name, replies[0]) if replies else None]

    def _bring_in(self, name: str, request: Request) -> list[_Outcome]:
        run = self._runs.get(name)
        if run is not None and self.settings.lists(run) and not run.is_leaving:
            if (workers := run.workers) is not None:
                if request.if_changed and not workers.reloader.has_new_code:
                    return []
                return self._ask(workers.reloader, name, request)
            run.try_again(self.settings.pipelines[name])
        return [lambda: self._added(name)]

    def _added(self, name: str) -> Reply | None:
        if name not in self.settings.pipelines:
            return Reply(False, f"{name} was removed again before it had loaded")
        if (run := self._runs.get(name)) is None or run.is_leaving:
            return None
        if run.problem:
            return Reply(False, f"{name} could not be loaded: {run.problem}")
        return Reply(True, f"added {name}") if run.is_ready else None

    def _removed(self, run: PipelineRun) -> _Outcome:
        def outcome() -> Reply | None:
            return None if run in self._runs.values() and run.is_leaving else Reply(True, f"removed {run.folder.name}")

        return outcome


def _of_pipeline(name: str, reply: Reply) -> Reply:
    return Reply(reply.is_done, f"{name}: {reply.text}" if name and reply.text else reply.text, reply.output)
