"""`pipeline dockerfile` writes the files that build an image."""

from pathlib import Path

import click

from pipeline.cli.arguments import folder_argument, pipeline_option
from pipeline.core.errors import SetupError
from pipeline.core.settings.listing import find_pipeline, find_top
from pipeline.docker.build_context import check_settings, update_dockerignore
from pipeline.docker.dockerfile_text import build_command, dockerfile_text
from pipeline.docker.install_source import Remote, installed_origin, named_origin


@click.command(epilog="Example: pipeline dockerfile my-model")
@folder_argument
@pipeline_option
@click.option(
    "--package",
    metavar="URL|PATH",
    help="Where the image gets pipeline: a git URL, a wheel or a clone. The default is where this copy came from.",
)
@click.option("--force", is_flag=True, help="Replace a Dockerfile that is there.")
def dockerfile(path: Path, pipeline: str | None, package: str | None, force: bool) -> None:
    """Write a Dockerfile and a .dockerignore for FOLDER.

    The image has the folder's requirements.txt installed, runs as an ordinary user and keeps its state on a volume.
    """
    folder = find_top(path if pipeline is None else Path(find_pipeline(path, pipeline).root))
    root, (states, notes) = Path(folder.root), check_settings(folder)
    try:
        origin = installed_origin() if package is None else named_origin(package)
        target, text = root / "Dockerfile", dockerfile_text(folder, origin).encode()
        if target.exists() and target.read_bytes() != text and not force:
            raise SetupError(f"{target} is there already, and nothing was written; --force replaces it.")
        had_list = (root / ".dockerignore").exists()
        added = update_dockerignore(root, states)
        target.write_bytes(text)
    except OSError as error:
        raise SetupError(f"cannot use {error.filename or root}: {error.strerror}.") from None
    if isinstance(origin, Remote) and origin.had_credentials:
        notes.append("the credentials in the package's URL were left out. If a build needs them, use --package PATH.")
    click.echo(f"Wrote {target}{'' if had_list else ' and .dockerignore'}.")
    if had_list and added:
        click.echo(f"Added to its .dockerignore: {' '.join(added)}")
    click.echo(f"Build it in that folder with: {build_command(folder, origin)}")
    for note in notes:
        click.echo(f"Note: {note}", err=True)
