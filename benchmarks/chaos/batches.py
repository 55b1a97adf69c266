"""OpenAI's batches: files of questions to the second pipeline, of which each line must get exactly one answer."""

import asyncio
import json
from collections import Counter
from dataclasses import dataclass
from typing import Any

from benchmarks.chaos.chats import answer_to, messages
from benchmarks.chaos.connection import Connection
from benchmarks.chaos.layout import OTHER_TEAM, ROOT

_LINES = 300
_ENDPOINT = "/v1/chat/completions"
_FORM = (
    '--edge\r\nContent-Disposition: form-data; name="purpose"\r\n\r\nbatch\r\n'
    '--edge\r\nContent-Disposition: form-data; name="file"; filename="lines.jsonl"\r\n\r\n{}\r\n--edge--\r\n'
)
_FORM_TYPE = "Content-Type: multipart/form-data; boundary=edge\r\n"


@dataclass(frozen=True)
class Batch:
    id: str
    team: str
    questions: list[str]
    """Each is also its line's `custom_id`."""

    async def is_running(self, connection: Connection) -> bool:
        return (await self._read(connection))["status"] in ("validating", "in_progress")

    async def judge(self, connection: Connection) -> Counter[str]:
        while await self.is_running(connection):
            await asyncio.sleep(0.1)
        if (batch := await self._read(connection))["status"] != "completed":
            return Counter(["batch did not complete"])
        files = [f"{ROOT}/v1/files/{batch[f'{kind}_file_id']}/content" for kind in ("output", "error", "input")]
        good, bad = [await self._results(connection, path) for path in files[:2]]
        wrongs = Counter[str]()
        wrongs["wrong lines in a batch"] += (good, bad) != (
            [(question, answer_to(question)) for question in self.questions if "invalid" not in question],
            [(question, 400) for question in self.questions if "invalid" in question],
        )
        for path in (*files, f"{ROOT}/v1/batches/{self.id}"):
            wrongs["batch open to the other team"] += (
                await connection.ask(OTHER_TEAM[self.team], "GET", path) is not None
            )
        for path, id in (("batches?limit=100", self.id), ("files", batch["input_file_id"])):
            listed = await connection.get(OTHER_TEAM[self.team], f"{ROOT}/v1/{path}")
            wrongs["in another's list"] += any(own["id"] == id for own in listed["data"])
        connection.mixes["line of a batch"] += len(good) + len(bad)
        return +wrongs

    async def _read(self, connection: Connection) -> Any:
        return await connection.get(self.team, f"{ROOT}/v1/batches/{self.id}") or {"status": "lost"}

    async def _results(self, connection: Connection, path: str) -> list[tuple[str, str | int]]:
        lines = map(json.loads, (await connection.ask(self.team, "GET", path) or b"").splitlines())
        return [(line["custom_id"], _answer_in(line["response"])) for line in lines]


async def start_batch(connection: Connection, team: str, number: int) -> Batch:
    questions = [f"{number}.{line} {'invalid' if line % 50 == 7 else 'slowly'}" for line in range(_LINES)]
    lines = [
        {"custom_id": own, "method": "POST", "url": _ENDPOINT, "body": {"model": "chat", "messages": messages(own)}}
        for own in questions
    ]
    form = _FORM.format("\n".join(map(json.dumps, lines))).encode()
    file = json.loads(await connection.ask(team, "POST", f"{ROOT}/v1/files", form, _FORM_TYPE) or b"")
    content = {"input_file_id": file["id"], "endpoint": _ENDPOINT, "completion_window": "24h"}
    batch = json.loads(await connection.ask(team, "POST", f"{ROOT}/v1/batches", content) or b"")
    return Batch(batch["id"], team, questions)


def _answer_in(response: dict[str, Any]) -> Any:
    status = response["status_code"]
    return response["body"]["choices"][0]["message"]["content"] if status == 200 else status
