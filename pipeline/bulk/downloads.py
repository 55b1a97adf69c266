"""Saves the files in a row's output beside the output file."""

import unicodedata
from typing import Any

from pipeline.bulk.output_file import OutputFile
from pipeline.client.results import files_in, link_of
from pipeline.client.synchronous import BaseClient


def download_files(client: BaseClient, value: Any, output: OutputFile, number: int) -> None:
    """Each file in `value` gets a `path` in place of its `url`."""
    names: set[str] = set()
    for position, file in enumerate(files_in(value), 1):
        name = link_of(file).name
        while _folded(name) in names:
            name = f"{position}-{name}"
        names.add(_folded(name))
        path = client.download(file, output.folder_for(number) / name)
        del file["url"]
        file["path"] = str(path.relative_to(output.target.parent))


def _folded(name: str) -> str:
    """On macOS, names that differ only in case or in how an accent is encoded are one file."""
    return unicodedata.normalize("NFD", name).casefold()
