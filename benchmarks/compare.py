"""Jobs a second, latency, CPU and memory of our server and its peers, each peer at its best batch size."""

import argparse
import contextlib
import sys
from collections.abc import Sequence

from benchmarks import compare_report, contenders, options, report, sweep, trials
from benchmarks.compare_report import Entry
from benchmarks.report import progress
from benchmarks.servers import Server
from benchmarks.workloads import WORKLOADS, Workload


def compare(workload: Workload, callers: Sequence[int], flags: argparse.Namespace) -> list[Entry]:
    sizes = {
        peer: dict.fromkeys(callers, flags.batch_size)
        if flags.batch_size
        else sweep.best_batch_sizes(peer, workload, callers, flags.reuse)
        for peer in flags.servers
        if peer in contenders.SIZED
    }
    entries = [
        Entry(workload.name, count, name, sizes[name][count] if name in sizes else None)
        for count in callers
        for name in flags.servers
    ]
    seconds = flags.seconds or workload.seconds
    quiet = [entry for entry in entries if entry.server not in contenders.POLLERS]
    _run_together(workload, quiet, seconds, flags.repeats, flags.warm_up)
    for poller in contenders.POLLERS:
        alone = [entry for entry in entries if entry.server == poller]
        _run_together(workload, alone, seconds, min(flags.repeats, flags.poller_repeats), flags.warm_up)
    return entries


def _run_together(workload: Workload, entries: Sequence[Entry], seconds: int, repeats: int, warm_up: int) -> None:
    """Fills in the entries, row by row. The servers of a row are all up, and take turns."""
    with contextlib.closing(_Lineup(workload)) as lineup:
        for callers in dict.fromkeys(entry.callers for entry in entries):
            row = [entry for entry in entries if entry.callers == callers]
            for entry in row:
                with entry.voided_by_errors():
                    trials.check(lineup.server_for(entry), workload)
            trials.in_turns(row, lambda entry: _take_turn(lineup, workload, entry, seconds, warm_up), repeats)
            for entry in row:
                if entry.error is not None:
                    progress(f"{entry}: void: {entry.error}")
                    lineup.stop(entry.server)


def _take_turn(lineup: "_Lineup", workload: Workload, entry: Entry, seconds: int, warm_up: int) -> None:
    if entry.error is not None:
        return
    with entry.voided_by_errors():
        server = lineup.server_for(entry)
        if not entry.trials:
            trials.warm_up(server, workload, entry.callers, warm_up)
        entry.trials.append(trials.measure(server, workload, entry.callers, seconds))
        progress(f"{entry}: {entry.trials[-1].jobs_per_second:,.0f}/s")


class _Lineup:
    """The running servers. One is started again only when a row wants it at another batch size."""

    def __init__(self, workload: Workload) -> None:
        self._workload = workload
        self._running: dict[str, tuple[int | None, Server, contextlib.ExitStack]] = {}

    def server_for(self, entry: Entry) -> Server:
        if entry.server not in self._running or self._running[entry.server][0] != entry.batch_size:
            self.stop(entry.server)
            stack = contextlib.ExitStack()
            server = stack.enter_context(contenders.start(entry.server, self._workload, entry.batch_size))
            self._running[entry.server] = entry.batch_size, server, stack
        return self._running[entry.server][1]

    def stop(self, name: str) -> None:
        if name in self._running:
            self._running.pop(name)[2].close()

    def close(self) -> None:
        for name in list(self._running):
            self.stop(name)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = options.parser("compare", __doc__)
    options.add_workloads(parser, list(WORKLOADS))
    options.add_servers(parser, ["ours", *contenders.PEERS])
    count = options.positive
    parser.add_argument("--callers", nargs="+", type=count, help="default: those at which a workload has a target")
    parser.add_argument("--seconds", type=count, help="of one timed run (default: 2 to 6, by workload)")
    parser.add_argument("--warm-up", type=count, default=trials.WARM_UP_SECONDS, help="seconds (default: %(default)s)")
    parser.add_argument("--repeats", type=count, default=3, help="default: %(default)s")
    parser.add_argument("--poller-repeats", type=count, default=2, help="at most, for LitServe and fastDeploy")
    flags = parser.parse_args(arguments)
    options.prepare_process()

    entries: list[Entry] = []
    for workload in (WORKLOADS[name] for name in flags.workloads):
        entries += compare(workload, flags.callers or list(workload.targets), flags)
    report.save(flags.name, compare_report.markdown(entries), compare_report.document(entries))
    compare_report.plot(entries, report.result_file(flags.name, "png"))
    return int(any(entry.error for entry in entries))


if __name__ == "__main__":
    sys.exit(main())
