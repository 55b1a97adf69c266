"""Which list of stages the index serves. No record may ever reach a stage of another list."""

from collections.abc import Sequence

import msgspec

from pipeline.core.config import StageConfig
from pipeline.core.counters import StageCounters
from pipeline.core.errors import SetupError
from pipeline.core.graph import Graph
from pipeline.index.sql.summary import StageLoad
from pipeline.index.sql.transaction import Transaction


def adopt(tx: Transaction, *, is_alone: bool) -> None:
    db, summary, own, served = tx.db, tx.summary, _own(tx), _served(tx)
    if served == own:
        return
    if not is_alone:
        require_own(tx)
    if served is not None and summary.inputs:
        raise SetupError(
            f"{mismatch(summary.inputs, db.name, served, own)} Put the earlier files and settings back and let "
            "those jobs end, or start once with --cancel-unfinished. Nothing was changed."
        )
    find = "SELECT id FROM stage_lists WHERE stages = ? AND gathers = ? AND sources = ?"
    if not db.rows(find, own):
        db.rows("INSERT INTO stage_lists (stages, gathers, sources) VALUES (?, ?, ?)", own)
    [(summary.stage_list,)] = db.rows(find, own)
    before = {counters.name: counters for counters in summary.counters.stages}
    summary.counters.stages = [before.get(name) or StageCounters(name) for name in db.config.stages]
    summary.loads = [StageLoad() for _ in db.stages]


def require_own(tx: Transaction) -> None:
    if (served := _served(tx)) is not None and served != _own(tx):
        raise SetupError(
            f"other processes on this index run the stages {_spelt(*served)}, but here they are {_spelt(*_own(tx))}. "
            "Give every process the same predictor files and config.yaml; to change the stages, stop them all first."
        )


def served_graph(tx: Transaction) -> Graph:
    """That for which the unfinished jobs were accepted."""
    if (served := _served(tx)) is None:
        return tx.db.graph
    names, gathers, sources = map(msgspec.json.decode, served)
    return Graph(
        {name: StageConfig(gather=at in gathers, after=sources.get(name, ())) for at, name in enumerate(names)}
    )


def mismatch(inputs: int, where: str, served: Sequence[str], own: Sequence[str]) -> str:
    return (
        f"{inputs} unfinished inputs in {where} were accepted for the stages {_spelt(*served)}, "
        f"but the stages are now {_spelt(*own)}."
    )


def _own(tx: Transaction) -> tuple[str, ...]:
    return stored_form(tx.db.graph)


def stored_form(graph: Graph) -> tuple[str, ...]:
    sources = {graph.names[at]: sorted(graph.after(at)) for at in range(graph.end) if graph.sources[at] != (at - 1,)}
    return tuple(msgspec.json.encode(value).decode() for value in (graph.names, sorted(graph.gathers), sources))


def _served(tx: Transaction) -> tuple[str, ...] | None:
    rows = tx.db.rows("SELECT stages, gathers, sources FROM stage_lists WHERE id = ?", (tx.summary.stage_list,))
    return next(iter(rows), None)


def _spelt(*stored: str) -> str:
    names, gathers, sources = map(msgspec.json.decode, stored)
    return ", ".join(
        name + f" (after {' and '.join(sources.get(name, ()))})" * (name in sources) + " (gather)" * (at in gathers)
        for at, name in enumerate(names)
    )
