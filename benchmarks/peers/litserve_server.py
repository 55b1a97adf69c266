"""Serves the predictors of the current folder under LitServe. It has no stages, so one worker calls them in turn."""

import sys
from pathlib import Path
from typing import Any

from fastapi import Response
from litserve import LitAPI, LitServer

from benchmarks import chain

# This also bounds the time spent fetching jobs that are already queued, so 1 ms would cut batches short; 0 spins.
BATCH_TIMEOUT = 0.01


class Chain(LitAPI):
    def setup(self, device: str) -> None:
        self._predictors = [chain.load(file) for file in chain.stage_files(Path.cwd())]

    # No annotation on `request`: LitServe would have FastAPI validate the body against it.
    def decode_request(self, request) -> Any:
        return request["input"]

    def predict(self, x: Any) -> Any:
        # At a batch size of 1 LitServe passes the bare value.
        if self.max_batch_size == 1:
            return chain.call(self._predictors, [x], 1)[0]
        return chain.call(self._predictors, x, self.max_batch_size)

    def encode_response(self, output: Any) -> Response:
        # A finished response skips FastAPI's encoder, which visits every number of a vector in Python.
        return Response(chain.to_json(output), media_type="application/json")


def main() -> None:
    host, port, batch_size = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
    api = Chain(max_batch_size=batch_size, batch_timeout=BATCH_TIMEOUT if batch_size > 1 else 0)
    # Its docs advise fast_queue, though 0.2.19 keeps to multiprocessing queues either way.
    server = LitServer(api, accelerator="cpu", devices=1, timeout=False, fast_queue=True)
    server.run(host=host, port=port, log_level="error", generate_client_file=False, access_log=False)


if __name__ == "__main__":
    main()
