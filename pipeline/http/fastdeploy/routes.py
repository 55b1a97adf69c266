"""The routes of this package."""

from starlette.routing import Route

from pipeline.http.service import Service

PUBLIC_PATHS: tuple[str, ...] = ()
"""Those that need no key."""


class FastDeployRoutes:
    def __init__(self, service: Service) -> None:
        self.routes: list[Route] = []
