"""Finds and lists files and batches. Each lies in the index of the pipeline that it is for."""

import re
from collections.abc import Callable, Mapping
from typing import TypeVar

from starlette.requests import Request
from starlette.responses import Response

from pipeline.core.request_files import FileRun, StoredFile
from pipeline.http.auth import Caller, caller_of
from pipeline.http.delivery.job_response import json_response
from pipeline.http.dialects.openai.errors import ApiError
from pipeline.http.dialects.openai.models import Models
from pipeline.http.service import Service
from pipeline.index.contract import Unavailable
from pipeline.jobs.refusals import quoted, unavailable

_Kept = TypeVar("_Kept", StoredFile, FileRun)
_ID = r"(file-|batch_)[0-9a-f]{38}"
_AFTER_ALL = "~"


async def find(models: Models, caller: Caller, kind: type[_Kept], id: str) -> tuple[Service, _Kept]:
    """To a team, another's is one that does not exist. An index that is away hides nothing in the others."""
    if re.fullmatch(_ID, id):
        between = f"{id[:-1]}{chr(ord(id[-1]) - 1)}{_AFTER_ALL}", f"{id}{_AFTER_ALL}"
        have_all_answered = models.are_all_open(caller)
        for service in models.open_to(caller):
            try:
                if found := await _read(service, caller, kind, between, 1, rising=True):
                    return service, found[0]
            except Unavailable:
                have_all_answered = False
        if not have_all_answered:
            raise unavailable("A model is not being served just now, and this may be one of its own; try again later.")
    raise ApiError(404, f"There is no {'file' if kind is StoredFile else 'batch'} {quoted(id)}.", code="not_found")


async def page(
    models: Models,
    request: Request,
    kind: type[_Kept],
    query: Mapping[str, str],
    limit: int,
    described: Callable[[_Kept], dict[str, object] | None],
) -> Response:
    """`described` gives None for one that is to be left out."""
    caller, after, rising = caller_of(request), query.get("after", ""), query.get("order") == "asc"
    if (after and not re.fullmatch(_ID, after)) or query.get("order", "asc") not in ("asc", "desc"):
        raise ApiError(400, "`after` must be the last id of the page before, and `order` must be asc or desc.")
    data: list[dict[str, object]] = []
    while len(data) <= limit:
        between, found = (after, _AFTER_ALL) if rising else ("", after or _AFTER_ALL), list[_Kept]()
        for service in models.open_to(caller):
            found += await _read(service, caller, kind, between, limit + 1, rising=rising)
        if not (found := sorted(found, key=lambda own: own.id, reverse=not rising)[: limit + 1]):
            break
        data, after = data + list(filter(None, map(described, found))), found[-1].id
    ids = [own["id"] for own in data[:limit]] or [None]
    reply = {
        "object": "list",
        "data": data[:limit],
        "first_id": ids[0],
        "last_id": ids[-1],
        "has_more": len(data) > limit,
    }
    return json_response(reply)


async def _read(
    service: Service, caller: Caller, kind: type[_Kept], between: tuple[str, str], most: int, *, rising: bool
) -> list[_Kept]:
    return await service.slow_reads.do(lambda jobs: jobs.kept(kind, caller.confined_to, between, most, rising=rising))
