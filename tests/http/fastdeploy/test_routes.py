import asyncio
from unittest.mock import Mock

import httpx
from starlette.routing import Router

from pipeline.core.config import Config
from pipeline.http.dialects.fastdeploy.routes import routes as fastdeploy_routes
from pipeline.index.contract import Unavailable


def test_no_route_stops_the_server_and_health_tells_of_an_index_that_is_away(tmp_path):
    service = Mock(code=tmp_path, is_draining=False, start=lambda work: work.close(), config=Config())
    service.reads.do.side_effect = service.slow_reads.do.side_effect = Unavailable

    async def ask():
        routes = fastdeploy_routes(service)
        async with httpx.AsyncClient(transport=httpx.ASGITransport(Router(routes))) as client:
            return {route.path.lstrip("/") for route in routes}, await client.get("http://in-process/health")

    names, reply = asyncio.run(ask())

    assert names == {"infer", "sync", "async", "result", "meta", "health", "prometheus_metrics"}
    assert (reply.status_code, reply.json()) == (503, {"reason": "The index cannot be reached"})
