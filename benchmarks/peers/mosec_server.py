"""Serves the predictors of the current folder under Mosec, one worker for each stage."""

import os
from pathlib import Path
from typing import Any

import msgspec
from mosec import Server, Worker

from benchmarks import chain


class Stage(Worker):
    """Values pass between stages by Mosec's default, pickle protocol 5."""

    def __init__(self) -> None:
        super().__init__()
        self._predictor = chain.load(Path(os.environ["PREDICTOR_FILE"]))

    def forward(self, data: Any) -> Any:
        # At a batch size of 1 Mosec passes the bare value.
        if self.max_batch_size == 1:
            return self._predictor([data], batch_size=1)[0]
        return self._predictor(data, batch_size=self.max_batch_size)

    # The defaults use the standard library's JSON, with indentation, which is several times slower.
    def deserialize(self, data: bytes) -> Any:
        return msgspec.json.decode(data)

    def serialize(self, data: Any) -> bytes:
        return chain.to_json(data)


def main() -> None:
    server = Server()
    for file in chain.stage_files(Path.cwd()):
        server.append_worker(
            Stage, max_batch_size=int(os.environ["BATCH_SIZE"]), max_wait_time=1, env=[{"PREDICTOR_FILE": str(file)}]
        )
    server.run()


if __name__ == "__main__":
    main()
