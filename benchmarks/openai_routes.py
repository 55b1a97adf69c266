"""OpenAI's routes: embeddings and streamed chat against other servers, and a batch of the largest size."""

import contextlib
import dataclasses
import json
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import httpx
from huggingface_hub import hf_hub_download

from benchmarks import options, report, servers, trials
from benchmarks.contenders import PEER_GRACE
from benchmarks.features import Row
from benchmarks.peers.install import peers_python
from benchmarks.places import BENCHMARKS
from benchmarks.report import progress
from benchmarks.servers import HOST, Command, Dialect, Server, ServerError
from benchmarks.workloads import TEXT, Workload, paragraphs, scratch_copy

EMBEDDINGS = Dialect(
    "/v1/embeddings", "/health", lambda text: {"model": "m", "input": text}, lambda reply: reply["data"][0]["embedding"]
)
SIZES = (1, 2, 4, 8, 32)
CHAT_MODEL, CHAT_CALLERS, CHAT_SECONDS = "HuggingFaceTB/SmolLM2-135M-Instruct", 16, 60
LINES, LINE_BYTES, BATCH_SIZE = 50_000, 4000, 32
_Serving = contextlib.AbstractContextManager[Server]


def _litserve(folder: Path, size: int, task: str = "embeddings") -> _Serving:
    python, port = peers_python("chat") if task == "chat" else peers_python(), servers.free_port()
    words = [str(python), "-m", "benchmarks.peers.litserve_openai", task, HOST, str(port), str(size)]
    return servers.running([Command(words, {"TMPDIR": str(folder.parent)})], folder, port, EMBEDDINGS, PEER_GRACE)


def _infinity(folder: Path, size: int) -> _Serving:
    """On the same ONNX file, and cutting texts at the same 256 tokens."""
    (model := folder / "model").mkdir()
    for name in ("onnx/model.onnx", "tokenizer.json", "tokenizer_config.json", "config.json"):
        shutil.copyfile(hf_hub_download("Xenova/all-MiniLM-L6-v2", name), model / Path(name).name)
    settings = json.loads((model / "config.json").read_text()) | {"max_position_embeddings": 256}
    (model / "config.json").write_text(json.dumps(settings))
    flags = f"v2 --engine optimum --device cpu --pooling-method mean --served-model-name m --batch-size {size}"
    flags += (
        f" --no-model-warmup --url-prefix /v1 --log-level error --host {HOST} --port {(port := servers.free_port())}"
    )
    words = [str(peers_python("infinity").with_name("infinity_emb")), *flags.split(), "--model-id", "."]
    command = Command(words, {"DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1"})
    return servers.running([command], model, port, EMBEDDINGS, PEER_GRACE)


def _ours(folder: Path, size: int) -> _Serving:
    (folder / "config.yaml").write_text("task: embeddings")
    return servers.ours(folder)


@contextlib.contextmanager
def _on_text(start: Callable[[Path, int], _Serving], size: int = 0) -> Iterator[Server]:
    with scratch_copy(TEXT) as folder, start(folder, size) as server:
        trials.warm_up(own := dataclasses.replace(server, dialect=EMBEDDINGS), TEXT, 64, 4)
        yield own


def _rate(server: Server) -> float:
    return trials.measure(server, TEXT, 64, TEXT.seconds).jobs_per_second


def embeddings(repeats: int) -> list[Row]:
    def alone(start: Callable[[Path, int], _Serving], size: int) -> float:
        with _on_text(start, size) as server:  # LitServe uses CPU while idle, so no peer runs during another's turn.
            return _rate(server)

    with _on_text(_ours) as ours:
        plain = dataclasses.replace(ours, dialect=servers.OURS)
        ratios = [_rate(ours) / _rate(plain) for _ in range(2 * repeats)]
        rows: list[Row] = [
            ["`/v1/embeddings` against `/predict`", "%", report.spread([100 * own for own in ratios]), "95 or more"]
        ]
        for name, start in (("infinity-emb", _infinity), ("LitServe", _litserve)):
            rates = {size: alone(start, size) for size in SIZES}
            best = max(rates, key=rates.__getitem__)
            rounds = [(_rate(ours), alone(start, best)) for _ in range(repeats)]
            progress(f"{name}: by batch size {rates}; ours and theirs {rounds}")
            ratio = report.spread([a / b for a, b in rounds])
            rows.append([f"Against {name}, at its best batch size of {best}", "ratio", ratio, "1.3 or more"])
    return rows


def _guidellm(server: Server) -> tuple[float, float]:
    """Tokens a second, and the median milliseconds to the first token."""
    chance, data, results = random.Random(1), server.folder / "prompts.jsonl", server.folder / "results.json"
    prompts = [
        {
            "prompt": f"Write a long story that begins: {text[:120]}",
            "output_tokens_count": 4 + round(chance.expovariate(1 / 44)),
        }
        for text in paragraphs()
    ]
    data.write_text("\n".join(map(json.dumps, prompts * 4)))
    flags = {
        "backend": f"kind=openai_http,target=http://{HOST}:{server.port},model={CHAT_MODEL},validate_backend=false",
        "profile": f"kind=concurrent,streams={CHAT_CALLERS}",
        "constraint": f"kind=max_duration,seconds={CHAT_SECONDS}",
        "data": f"kind=json_file,path={data}",
        "output": f"kind=json,path={results}",
    }
    words = [peers_python("chat").with_name("guidellm"), "run", "--disable-console"]
    subprocess.run([*words, *(f"--{name}={value}" for name, value in flags.items())], check=True, cwd=server.folder)
    metrics = json.loads(results.read_text())["benchmarks"][0]["metrics"]
    if metrics["request_totals"]["errored"]:
        raise ServerError(f"guidellm counted errors: {metrics['request_totals']}")
    return metrics["output_tokens_per_second"]["total"]["mean"], metrics["time_to_first_token_ms"]["successful"][
        "median"
    ]


def chat(repeats: int) -> list[Row]:
    rounds = []
    with tempfile.TemporaryDirectory(prefix="bench-", dir="/var/tmp") as parent:
        folder, python = Path(parent, "chat"), {"PIPELINE_STAGES_DEFAULT_PYTHON": str(peers_python("chat"))}
        subprocess.run(
            [sys.executable, "-m", "pipeline", "init", folder, "--task", "chat"], check=True, capture_output=True
        )
        for _ in range(repeats):
            with servers.ours(folder, python) as server:
                ours = _guidellm(server)
            with _litserve(folder, CHAT_CALLERS, "chat") as server:
                rounds.append((*ours, *_guidellm(server)))
            progress(f"tokens a second and first token, ours and LitServe's: {rounds[-1]}")
    rate, first, their_rate, their_first = map(report.spread, zip(*rounds, strict=True))
    return [
        [f"Streamed chat at {CHAT_CALLERS} callers", "tokens/s", rate],
        ["The same for LitServe", "tokens/s", their_rate],
        ["Ours against LitServe", "ratio", report.spread([own[0] / own[2] for own in rounds]), "2 or more"],
        ["The time to the first token, median", "ms", first, f"under LitServe's {their_first}"],
    ]


def batch(repeats: int) -> list[Row]:
    workload = Workload("vectors", BENCHMARKS / "stages/vectors", list, {}, 0, 0)
    with scratch_copy(workload) as folder:
        (folder / "config.yaml").write_text(f"task: embeddings\nstages: {{default: {{batch_size: {BATCH_SIZE}}}}}")
        with (requests := folder / "requests.jsonl").open("w") as file:
            for number in range(LINES):
                line = {"custom_id": str(number), "url": EMBEDDINGS.path, "body": {"input": "x" * (LINE_BYTES - 70)}}
                print(json.dumps(line), file=file)
        with (
            servers.ours(folder) as server,
            httpx.Client(base_url=f"http://{HOST}:{server.port}", timeout=120, trust_env=False) as http,
            requests.open("rb") as upload,
        ):
            rest, id = (
                server.tree.memory_mb(),
                http.post("/v1/files", data={"purpose": "batch"}, files={"file": upload}).json()["id"],
            )
            began, memory, waits = time.monotonic(), [], []
            run = http.post("/v1/batches", json={"input_file_id": id, "endpoint": EMBEDDINGS.path}).json()
            while (run := server.get(f"/v1/batches/{run['id']}"))["status"] in ("validating", "in_progress"):
                time.sleep(0.4 * random.random())
                if run["request_counts"]["completed"]:
                    memory.append(server.tree.memory_mb())
                    waits += [http.post("/predict", json={"inputs": ["a"]}).json()["stages"][0]["waited"]]
            seconds = time.monotonic() - began
            with http.stream("GET", f"/v1/files/{run['output_file_id']}/content") as reply:
                if len({json.loads(line)["custom_id"] for line in reply.iter_lines()}) != LINES:
                    raise ServerError(f"the batch lacks results: {run}")
            memory.append(server.tree.memory_mb())
    call = 0.01 + 0.0005 * BATCH_SIZE
    return [
        [
            f"A batch of {LINES:,} lines and 200 MB, against the model's own rate",
            "%",
            100 * LINES / seconds * call / BATCH_SIZE,
            "90 or more",
        ],
        ["The server's memory before it", "MB", rest],
        ["The most in its first quarter", "MB", max(memory[: len(memory) // 4])],
        ["The most in all of it", "MB", max(memory), "flat"],
        [
            "A live caller's wait beside it, with the batch that is running, median",
            "batches",
            statistics.median(waits) / call,
        ],
        [f"The same, the worst of {len(waits)}", "batches", max(waits) / call, "2 or less"],
    ]


PARTS = {part.__name__: part for part in (embeddings, chat, batch)}


def main(arguments: Sequence[str] | None = None) -> int:
    return options.run_parts("openai_routes", __doc__, PARTS, arguments)


if __name__ == "__main__":
    sys.exit(main())
