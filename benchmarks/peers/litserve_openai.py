"""Serves the current folder at LitServe's own OpenAI routes: the text workload, or the starter for chat."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from litserve import LitAPI, LitServer, OpenAIEmbeddingSpec, OpenAISpec

from benchmarks import chain
from benchmarks.peers.litserve_server import BATCH_TIMEOUT

# Callers whose answers end together come back within this time, and so share the next batch.
CHAT_BATCH_TIMEOUT = 0.2


class Embeddings(LitAPI):
    def setup(self, device: str) -> None:
        self._predictors = [chain.load(file) for file in chain.stage_files(Path.cwd())]

    def predict(self, x: Any) -> Any:
        if self.max_batch_size == 1:
            return chain.call(self._predictors, [x], 1)[0]
        return chain.call(self._predictors, x, self.max_batch_size)


class Chat(LitAPI):
    """The starter's model, cache and sampling, in LitServe's batched stream. An ended answer leaves the cache."""

    def setup(self, device: str) -> None:
        chain.load(Path.cwd() / "predictors/predictor.py")
        self._starter = sys.modules["predictor"]

    def predict(self, requests: Any) -> Iterator[list[dict[str, Any]]]:
        starter = self._starter
        with starter.torch.inference_mode():
            cache, given = starter.KvCache(starter.model), [own.model_dump(exclude_unset=True) for own in requests]
            running = answers = [
                starter.Answer(at, own["messages"], own, starter.tokenizer, starter.model)
                for at, own in enumerate(given)
            ]
            scores = [cache.add(answer.prompt) for answer in answers]
            while running:
                texts = {answer.index: answer.extend(own)[:1] for answer, own in zip(running, scores, strict=True)}
                yield [_delta(answer, texts.get(answer.index, [])) for answer in answers]
                cache.keep(rows := [row for row, answer in enumerate(running) if not answer.has_ended])
                if running := [running[row] for row in rows]:
                    scores = cache.step([answer.tokens[-1] for answer in running])

    def unbatch(self, output: Any) -> Any:
        yield from output

    def encode_response(self, output: Any) -> Any:
        yield from output


def _delta(answer: Any, news: list[object]) -> dict[str, Any]:
    text, counts = "".join(own for own in news if isinstance(own, str)), (len(answer.prompt), len(answer.tokens))
    usage = {"prompt_tokens": counts[0], "completion_tokens": counts[1], "total_tokens": sum(counts)}
    return {"role": "assistant", "content": text, **usage}


def main() -> None:
    task, host, port, size = sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4])
    if task == "chat":
        api = Chat(max_batch_size=size, batch_timeout=CHAT_BATCH_TIMEOUT, spec=OpenAISpec())
    else:
        api = Embeddings(max_batch_size=size, batch_timeout=BATCH_TIMEOUT * (size > 1), spec=OpenAIEmbeddingSpec())
    server = LitServer(api, accelerator="cpu", devices=1, timeout=False, fast_queue=True)
    server.run(host=host, port=port, log_level="error", generate_client_file=False, access_log=False)


if __name__ == "__main__":
    main()
