"""The pipelines that the HTTP process serves. They follow what the supervisor says, with no restart."""

import asyncio
import time
from collections.abc import Callable

from msgspec.structs import replace
from starlette.routing import Route, Router

from pipeline.core.child_protocol.events import Drained, Notice
from pipeline.core.child_protocol.link import Link
from pipeline.core.child_protocol.specs import HttpSpec, ServedPipeline
from pipeline.http.auth import Access, Caller
from pipeline.http.delivery import finishing, report_sender
from pipeline.http.delivery.webhook_sender import WebhookSender
from pipeline.http.routes.submit import Submitter
from pipeline.http.service import OpenIndex, Service
from pipeline.jobs.refusals import Problem, quoted
from pipeline.tracing.switch import start_export

_BETWEEN_TRIES = 5.0


class OpenPipeline:
    def __init__(self, service: Service, routes: list[Route]) -> None:
        self.service = service
        self.submitter = submitter = Submitter(service)
        self.submissions = {"/predict": submitter.predict, "/jobs": submitter.jobs}
        """The two routes that bypass the router, for speed."""
        self.router = Router(routes, redirect_slashes=False)
        self.is_drained = self.is_finishing = False


class Pipelines:
    def __init__(
        self, spec: HttpSpec, link: Link, open_index: OpenIndex, routes: Callable[[Service], list[Route]]
    ) -> None:
        self.open: dict[str, OpenPipeline] = {}
        self.predict_lines: dict[bytes, OpenPipeline] = {}
        """By the first line of a request to their `/predict`."""
        self.is_lone = "" in spec.pipelines
        self._link = link
        self._open_index = open_index
        self._routes = routes
        self._try_again_at: float | None = None
        self._closing: set[asyncio.Task[None]] = set()
        self._spans = None
        if export := start_export("no job is traced"):
            from pipeline.tracing.job_spans import JobSpans

            self._spans = JobSpans(export)
        self._apply(spec)

    def find(self, name: str, caller: Caller) -> OpenPipeline:
        """Raises Problem."""
        if name not in self.spec.pipelines or not caller.may_call(name):
            raise Problem(
                404, f"There is no pipeline {quoted(name)}; {self.spec.config.root_path}/pipelines lists them."
            )
        if (found := self.open.get(name)) is None:
            is_failed = self.spec.pipelines[name].state == "failed"
            state = "could not be loaded, and the server's log says why" if is_failed else "is starting"
            detail = f"The pipeline {name} {state}. Accepted jobs are safe; try again later."
            raise Problem(503, detail, {"Retry-After": "10" if is_failed else "1"})
        return found

    def callable_by(self, caller: Caller) -> dict[str, ServedPipeline]:
        return {name: served for name, served in self.spec.pipelines.items() if caller.may_call(name)}

    def tick(self) -> None:
        """Call it ten times a second."""
        if newer := self._link.newer_spec(HttpSpec):
            self._apply(newer)
        elif self._try_again_at is not None and time.monotonic() > self._try_again_at:
            self._apply(self.spec)
        for name, pipeline in self.open.items():
            if not (service := pipeline.service).is_resting:
                service.watcher.tick()
            if service.served.is_finishing and not pipeline.is_finishing:
                pipeline.is_finishing = True
                service.start(finishing.report_when_finished(service))
            if service.is_stopping and service.is_idle and not pipeline.is_drained:
                pipeline.is_drained = True
                self._link.send(Drained(name))

    def flush_spans(self) -> None:
        """Those that are still in the index go out after the next start."""
        if self._spans:
            self._spans.flush()

    def _apply(self, spec: HttpSpec) -> None:
        self.spec, self.access, self._try_again_at = spec, Access(spec.config), None
        for name, pipeline in list(self.open.items()):
            if (served := spec.pipelines.get(name)) and served.run == pipeline.service.served.run:
                pipeline.service.update(served)
            else:
                self._close(self.open.pop(name).service)
        for name, served in spec.pipelines.items():
            if served.run and name not in self.open:
                self._open(name, served)
        self.predict_lines = {
            f"POST {path}/predict HTTP/1.1".encode(): pipeline
            for name, pipeline in self.open.items()
            for path in (name and f"/pipelines/{name}", pipeline.service.config.root_path)
        }
        self._link.shared_status.applied_version = self._link.spec_version

    def _open(self, name: str, served: ServedPipeline) -> None:
        try:
            service = Service(served, self._link, self._open_index, self.spec.metrics_command, self._spans)
        except Exception as error:
            if self.is_lone:
                raise
            self._link.send(Notice(f"cannot open the index, and will try again: {error}", pipeline=name))
            self._try_again_at = time.monotonic() + _BETWEEN_TRIES
            return
        self.open[name] = OpenPipeline(service, self._routes(service))
        service.start(WebhookSender(service).run())
        if service.has_reports:
            service.start(report_sender.keep_sending(service))

    def _close(self, service: Service) -> None:
        service.update(replace(service.served, state="stopping"))
        self._closing.add(task := asyncio.create_task(service.close()))
        task.add_done_callback(self._closing.discard)
