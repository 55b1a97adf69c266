"""Finds a pipeline's stages from the names of its files, without importing any of them."""

import os
import re
from difflib import SequenceMatcher
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from pipeline.core.errors import SetupError
from pipeline.core.text import encodable

CONFIG_FILE = "config.yaml"
CODE_FOLDER = "predictors"
LOCK_FILE = "server.lock"
"""In the state folder, and in the folder of each `pipeline worker`."""
LINK_FILE = "served-as"
"""In the state folder of a server that was started through a link: the path by which it was."""

_STAGE = r"predictor(?:_([0-9]+))?\.py"
# Nothing may stand between the number and `.py`, nor may a backup's ending follow: such files are set aside on purpose.
_LIKE_A_STAGE = r"\s*([a-z]+)[\s_.-]*(\d*)\s*\.py(?:\.py|\.txt)?\s*"


class Folder(Struct, frozen=True):
    root: str
    """Absolute. Holds config.yaml and the state."""
    code: str
    """Absolute. Holds the predictors: `root/predictors`, or `root` itself."""
    stages: tuple[str, ...]
    """The stems of the predictors' files, in the order in which they run. A folder that lists `pipelines` has none."""
    top: str = ""
    """The folder that lists this one, if it is served so."""
    name: str = ""
    """Its name there."""
    link: str = ""
    """The path by which it was named, if that leads through a link, which may be moved later."""


def find_folder(path: Path) -> Folder:
    try:
        return replace(_find(Path(os.path.realpath(path))), link=link_in(path))
    except OSError as error:
        raise SetupError(f"Cannot read {error.filename or path}: {error.strerror}.") from None


def find_again(folder: Folder) -> Folder:
    """As it is now, and where its link leads now."""
    return replace(find_folder(Path(folder.link or folder.root)), top=folder.top, name=folder.name)


def link_in(path: Path) -> str:
    """A shell's PWD still names the link through which it entered a folder."""
    real, named = os.path.realpath(path), os.path.normpath(os.path.join(os.environ.get("PWD", ""), path))
    if not os.path.isabs(named) or os.path.realpath(named) != real:
        named = os.path.abspath(path)
    return named if named != real and os.path.realpath(named) == real else ""


def has_predictors(root: Path) -> bool:
    return any(re.fullmatch(_STAGE, file.name) for place in (root, root / CODE_FOLDER) for file in place.glob("*.py"))


def name_of(code: Path) -> str:
    """What to call a pipeline whose example gives no name, from the folder that holds its predictors."""
    return encodable(code.parent.name if code.name == CODE_FOLDER else code.name)


def requirements_of(code: Path) -> list[Path]:
    """The requirements.txt at the top of the folder and the one beside the predictors, where there are such."""
    places = [code.parent, code] if code.name == CODE_FOLDER else [code]
    return [path for place in places if (path := place / "requirements.txt").is_file()]


def _find(root: Path) -> Folder:
    if not root.exists():
        raise SetupError(f"There is no folder {root}; check the path, or make a pipeline there with `pipeline init`.")
    if not root.is_dir():
        raise SetupError(f"{root} is a file; name the pipeline's folder instead, such as {root.parent}.")
    if root.name == CODE_FOLDER and (root.parent / CONFIG_FILE).exists() and not (root / CONFIG_FILE).exists():
        # Started from inside predictors/, the pipeline would otherwise run without its settings, keys included.
        root = root.parent

    inner = root / CODE_FOLDER
    beside = _stages_in(root)
    below = _stages_in(inner) if inner.is_dir() else ()
    if beside and below:
        raise SetupError(
            f"{root} has predictors in two places, {beside[0]}.py and {CODE_FOLDER}/{below[0]}.py; "
            f"keep them all in {CODE_FOLDER}/, or all in the folder itself."
        )
    if not beside and not below:
        raise SetupError(
            f"{root} has no predictors: expected predictor_1.py, predictor_2.py, ... or a lone predictor.py, "
            f"in it or in its {CODE_FOLDER}/ folder. `pipeline init FOLDER` writes a pipeline to start from."
        )
    return Folder(root=str(root), code=str(inner if below else root), stages=below or beside)


def _stages_in(folder: Path) -> tuple[str, ...]:
    found: dict[int | None, Path] = {}
    for file in sorted(folder.iterdir()):
        match = re.fullmatch(_STAGE, file.name)
        if match is None:
            _refuse_near_miss(file)
            continue
        if not file.is_file():
            raise SetupError(f"{file} is named as a stage but is a folder or a broken link; mend it or rename it.")
        number = int(match[1]) if match[1] else None
        if number in found:
            raise SetupError(f"{found[number]} and {file.name} are both stage {number}; renumber or remove one.")
        found[number] = file

    numbered = [found[number] for number in sorted(number for number in found if number is not None)]
    if None in found and numbered:
        raise SetupError(
            f"{found[None]} has no place in the order beside {numbered[0].name}; "
            "give it a number, or another name if it is no stage."
        )
    return tuple(file.stem for file in numbered or found.values())


def _refuse_near_miss(file: Path) -> None:
    """A pipeline that lacks a stage still runs, and gives wrong answers."""
    match = re.fullmatch(_LIKE_A_STAGE, file.name.lower())
    if match is None:
        return
    word, number = match.groups()
    # The ratio lets through one slip of a letter, but not other words such as `predict` or `prediction`.
    if word == "predictor" or (number and SequenceMatcher(None, word, "predictor").ratio() > 0.88):
        meant = f"predictor_{int(number)}.py" if number else "predictor.py"
        raise SetupError(
            f"{file} looks like a stage but would not run; rename it to {meant}, or to something else if it is none."
        )
