"""The `pipeline` command."""

from typing import Any

import click

from pipeline.cli.check import check
from pipeline.cli.init import init
from pipeline.cli.serve import serve
from pipeline.cli.tune import tune
from pipeline.core.errors import PipelineError


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except PipelineError as error:
            raise click.ClickException(str(error)) from None


@click.group(
    cls=_Commands, commands=[check, init, serve, tune], context_settings={"help_option_names": ["-h", "--help"]}
)
@click.version_option(package_name="predictor-pipeline")
def main() -> None:
    """Serve a chain of Python models from a durable queue."""
