"""Which pipeline a request's `model` names, and `/v1/models`."""

import time

from starlette.requests import Request
from starlette.responses import Response

from pipeline.core.child_protocol.specs import ServedPipeline
from pipeline.core.config import ModelTask
from pipeline.core.stage_discovery import name_of
from pipeline.http.auth import Caller, caller_of
from pipeline.http.delivery.job_response import json_response
from pipeline.http.dialects.openai.errors import ApiError
from pipeline.http.dialects.openai.paths import PATHS
from pipeline.http.pipelines import OpenPipeline, Pipelines
from pipeline.http.service import Service
from pipeline.jobs.refusals import quoted


class Models:
    def __init__(self, pipelines: Pipelines) -> None:
        self._pipelines = pipelines
        self._started_at = int(time.time())

    def open_to(self, caller: Caller) -> list[Service]:
        """There is at least one."""
        if not (served := self._served(caller)):
            raise ApiError(
                404, "No pipeline that you may call has a `task`; set one in its config.yaml, such as `task: chat`."
            )
        found = [self._pipelines.open[name].service for name in served if name in self._pipelines.open]
        return found or [self._pipelines.find(next(iter(served)), caller).service]

    def are_all_open(self, caller: Caller) -> bool:
        return self._served(caller).keys() <= self._pipelines.open.keys()

    def find(self, caller: Caller, model: str | None, task: ModelTask | None) -> OpenPipeline:
        """A lone pipeline answers to any name."""
        served, name = self._served(caller), "" if self._pipelines.is_lone else model
        if name not in served or name is None:
            names = ", ".join(name for name, own in served.items() if task in (None, own.config.task)) or "none"
            what = "`model` is missing" if model is None else f"There is no model {quoted(model)}"
            detail = f"{what}; those{f' for {task}' if task else ''} are: {names}."
            raise ApiError(400 if model is None else 404, detail, "model", "model_not_found")
        if (own := served[name].config.task) and task not in (None, own):
            detail = (
                f"{f'The model {name}' if name else 'This model'} is for {own}, not {task}; call it at {PATHS[own]}."
            )
            raise ApiError(400, detail, "model", "model_not_supported")
        pipeline = self._pipelines.find(name, caller)
        pipeline.service.note_request()
        return pipeline

    async def list_all(self, request: Request) -> Response:
        data = [await self._described(name, caller_of(request)) for name in self._served(caller_of(request))]
        return json_response({"object": "list", "data": data})

    async def describe(self, request: Request) -> Response:
        caller, name = caller_of(request), request.path_params["model"]
        self.open_to(caller)
        self.find(caller, name, None)
        return json_response(await self._described(name, caller))

    def _served(self, caller: Caller) -> dict[str, ServedPipeline]:
        return {name: own for name, own in self._pipelines.callable_by(caller).items() if own.config.task}

    async def _described(self, name: str, caller: Caller) -> dict[str, object]:
        name = name or await name_of_model(self._pipelines.find("", caller).service)
        return {"id": name, "object": "model", "created": self._started_at, "owned_by": "predictor-pipeline"}


async def name_of_model(service: Service) -> str:
    if name := service.config.listed_as or service.config.name:
        return name
    return (await service.slow_reads.do(lambda jobs: jobs.sample())).name or name_of(service.code)
