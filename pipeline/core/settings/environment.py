"""Reads the settings in `PIPELINE_*` variables.

The prefix is not ours alone: CI systems set PIPELINE_ID or PIPELINE_STAGE, and Kubernetes describes a Service
named `pipeline` with it. So an unknown variable is refused only where it was plainly meant for this program.
"""

import re
from collections.abc import Collection, Mapping

from pipeline.core.errors import SetupError
from pipeline.core.settings.keys import Given, KeyPath, Section, Setting, flatten, nearest, parse_line, quoted

PREFIX = "PIPELINE_"
WORKER_KEY = "PIPELINE_WORKER_KEY"


def variable_for(path: KeyPath) -> str:
    return PREFIX + "_".join(path).upper()


def read_variables(
    environ: Mapping[str, str], schema: Section, named: Collection[str], unread: Collection[KeyPath], *, any_stage: bool
) -> dict[KeyPath, Setting]:
    """`named` are the variables that the file reads as `${NAME}`, which may be called anything.

    With `any_stage`, a variable may be for a stage that only another pipeline of the server has.
    """
    keys = flatten(schema)
    paths = {variable_for(path).removeprefix(PREFIX): path for path, key in keys.items() if key.has_variable}
    settings: dict[KeyPath, Setting] = {}
    for name in sorted(name for name in environ if name.startswith(PREFIX)):
        text = environ[name]
        path = paths.get(name.removeprefix(PREFIX))
        if re.match(r"(tcp|udp|sctp)://", text):  # A Kubernetes service link.
            continue
        if path is None:
            # A remote worker learns the names of the other stages only from its server.
            is_unread = ("stages",) in unread and name.startswith(f"{PREFIX}STAGES_")
            is_others = (
                any_stage and re.sub(r"PREDICTOR(_[0-9]+)?", "DEFAULT", name.removeprefix(PREFIX), count=1) in paths
            )
            if name not in named and name != WORKER_KEY and not (is_unread or is_others):
                _refuse_near_miss(name, paths)
        # Compose and Helm pass on a variable that has no value as an empty one.
        elif path[:1] not in unread and path not in unread and (text.strip() or keys[path].secret):
            settings[path] = parse_line(path, keys[path], Given(text, name, quoted(text)))
    return settings


def _refuse_near_miss(name: str, known: Collection[str]) -> None:
    rest = name.removeprefix(PREFIX).upper()
    ours = re.match(r"LIMITS_|STAGES_+(DEFAULT|PREDICTOR)", rest)
    # The cutoff keeps STAGE and STATUS apart from STATE.
    if meant := nearest(rest, known, cutoff=0 if ours else 0.85):
        raise SetupError(f"{name} is no setting; did you mean {PREFIX}{meant}? Rename it or unset it.")
