"""The machine's cores, and each worker's share of them."""

import math
import os
import platform
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import psutil

from pipeline.supervisor.placement import gpus
from pipeline.supervisor.placement.cgroups import ROOT, own_groups, read

THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "RAYON_NUM_THREADS",
)
_DOMINANT = 2 / 3


def available_cores(cgroups: Path = ROOT) -> int:
    """Physical cores, within the affinity mask and any quota, which `os.cpu_count` ignores."""
    counts = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        counts.append(len(os.sched_getaffinity(0)))
    quotas = [read(folder / "cpu.max") for folder in own_groups(cgroups)]
    quotas.append(f"{read(cgroups / 'cpu/cpu.cfs_quota_us')} {read(cgroups / 'cpu/cpu.cfs_period_us')}")
    for quota in quotas:
        if match := re.fullmatch(r"(\d+)\s+(\d+)\s*", quota):
            counts.append(math.ceil(int(match[1]) / int(match[2])))
    return max(1, min(counts))


def operator_set_threads(environment: Mapping[str, str]) -> bool:
    return any(name in environment for name in THREAD_VARIABLES)


def worker_environment(environment: Mapping[str, str], cores: int, workers: int) -> dict[str, str]:
    """Each stage may use all the cores at first, because nobody knows yet which one does the work."""
    # The other libraries fall back on this one, so a default of ours for them would overrule the operator.
    if "OMP_NUM_THREADS" in environment:
        return dict(environment)
    return {**dict.fromkeys(THREAD_VARIABLES, str(max(1, cores // workers))), **environment}


def share_cores(cores: int, cpu_seconds: Sequence[float], workers: Sequence[int]) -> list[int]:
    """Threads for a worker of each stage, in proportion to its work. One that does most of it keeps every core."""
    shares = [seconds / sum(cpu_seconds) for seconds in cpu_seconds]
    stage_cores = [cores if share >= _DOMINANT else round(cores * share) for share in shares]
    return [max(1, own // count) for own, count in zip(stage_cores, workers, strict=True)]


def describe_hardware(cores: int, environment: Mapping[str, str]) -> str:
    model = re.search(r"^model name\s*:\s*(.+)$", read(Path("/proc/cpuinfo")), re.MULTILINE)
    parts = [f"{cores} x {model[1] if model else platform.machine()}"]
    for information in sorted(Path("/proc/driver/nvidia/gpus").glob("*/information")):
        parts += re.findall(r"^Model:\s*(.+)$", read(information), re.MULTILINE)
    if gpus.VARIABLE in environment:
        parts.append(f"{gpus.VARIABLE}={environment[gpus.VARIABLE]}")
    return ", ".join(parts)
