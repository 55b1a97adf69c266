"""Where the benchmarks keep things."""

from pathlib import Path

BENCHMARKS = Path(__file__).parent.absolute()
REPOSITORY = BENCHMARKS.parent
RESULTS = BENCHMARKS / "results"
PEERS_VENV = BENCHMARKS / ".peers" / "venv"
