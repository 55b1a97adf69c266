"""What an input must come to if nothing fails, worked out from its text alone, with none of the product's code."""

from typing import TypeAlias

from benchmarks.chaos.layout import LAST

Positions: TypeAlias = tuple[int, ...]
Place: TypeAlias = tuple[int, Positions]
"""A stage, and the positions of a part."""

_PARTS = 3


class Expected:
    def __init__(self, text: str) -> None:
        self._text = text
        self.runs: dict[Place, str] = {}
        """The text that each run of a stage gets."""
        self.outrun: set[Place] = set()
        """The runs that a `Done` beside them may cut short, or prevent."""
        self.last = LAST
        """The stage that gives the output."""
        self.output = self._graph()

    def _graph(self) -> str:
        if "done@1" in self._text:
            self.last = 1
            return self._sign(1, (), self._text)
        joined = {path: self._branches(path, value) for path, value in self._run(1, (), self._text).items()}
        if self.last != LAST:
            return joined[()]
        return self._sign(LAST, (), f"{self._text}<input+{_from(4, (), joined)}")

    def _branches(self, path: Positions, value: str) -> str:
        is_chosen = path in ((), (1,))
        stages = [2] if "left@1" in self._text else [3] if "right@1" in self._text and is_chosen else [2, 3]
        outputs = {stage: self._run(stage, path, value) for stage in stages}
        if 2 in stages and is_chosen and "done@2" in self._text:
            self.outrun.add((3, path))
            self.last = LAST if path else 2
            return self._sign(2, path, value)
        return self._sign(4, path, "+".join(_from(stage, path, outputs[stage]) for stage in stages))

    def _run(self, stage: int, path: Positions, value: str) -> dict[Positions, str]:
        signed = self._sign(stage, path, value)
        if f"split@{stage}" in self._text:
            return {(*path, part): f"{signed}/{part}" for part in range(_PARTS)}
        return {path: signed}

    def _sign(self, stage: int, path: Positions, value: str) -> str:
        self.runs[stage, path] = value
        return f"{value}|{stage}"


def _from(source: int, path: Positions, values: dict[Positions, str]) -> str:
    """How a join at that path writes what one source gave it."""
    return f"{'+'.join(values.values())}<predictor_{source}{'' if path in values else '[]'}"
