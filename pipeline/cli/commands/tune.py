"""`pipeline tune` explains each stage's batch size."""

from pathlib import Path

import click
import msgspec

from pipeline.cli.arguments import folder_argument, pipeline_option
from pipeline.core.config import StageConfig
from pipeline.processes.supervisor_setup import measure, read_folder
from pipeline.stage.batching.batcher import Batcher, Profile


@click.command(epilog="Example: pipeline tune my-model --again")
@folder_argument
@pipeline_option
@click.option("--again", is_flag=True, help="Forget what was learnt, and measure on the example.")
@click.option(
    "--memory", is_flag=True, help="Also find the largest batch that fits in memory, and keep it as a ceiling."
)
def tune(path: Path, pipeline: str | None, again: bool, memory: bool) -> None:
    """Show what a batch costs in each stage, and why it has its batch size.

    This is what the stages have learnt from traffic. If they have not run yet, they are measured on the example.
    """
    folder, config = read_folder(path, pipeline)
    learnt, probes = measure(folder, config, again=again, memory=memory)
    for sequence, (name, stage) in enumerate(config.stages.items()):
        _show(name, stage, sequence, msgspec.json.decode(learnt.get(name, "{}"), type=Profile))
        if ready := probes.get(sequence):
            click.echo(f"  {_memory_verdict(ready.fits, stage)}")


def _memory_verdict(fits: int | None, stage: StageConfig) -> str:
    if stage.rate_limit:
        return "Memory was not probed, since this stage has a rate_limit, and its calls may cost money."
    if fits is None:
        return "Memory was not probed, since no example reaches this stage."
    if fits >= stage.max_batch_size:
        return f"{fits} of the example's largest input fit in memory; raise max_batch_size to probe further."
    return f"{fits} of the example's largest input fit in memory. To make that firm, set max_batch_size a little lower."


def _show(name: str, stage: StageConfig, sequence: int, profile: Profile) -> None:
    explanation = Batcher(stage, sequence, profile).explain()
    click.echo(f"\n{name}: batch size {explanation.batch_size}, wait up to {explanation.max_wait * 1000:.3g} ms")
    click.echo(f"  {explanation.reason}")
    if explanation.curve:
        click.echo("   batch   ms a call   inputs a second")
    best = max((point.inputs_per_second for point in explanation.curve), default=0.0)
    for point in explanation.curve:
        bar = "#" * round(30 * point.inputs_per_second / best)
        mark = ">" if point.batch_size == explanation.batch_size else " "
        click.echo(
            f"  {mark}{point.batch_size:5}  {point.seconds * 1000:10.2f}  {point.inputs_per_second:16,.1f}  {bar}"
        )
