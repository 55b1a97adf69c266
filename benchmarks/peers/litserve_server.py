"""Serves the predictors of the current folder under LitServe. It has no stages, so one worker calls them in turn."""

import os
import sys
from pathlib import Path
from typing import Any

from fastapi import Response
from litserve import LitAPI, LitServer

from benchmarks import chain

BATCH_TIMEOUT = float(os.environ.get("BT", 0.01))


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
    server = LitServer(api, accelerator="cpu", devices=1, timeout=False, fast_queue=os.environ.get("FQ", "1") == "1")
    server.run(host=host, port=port, log_level="error", generate_client_file=False, access_log=False)


if __name__ == "__main__":
    main()
