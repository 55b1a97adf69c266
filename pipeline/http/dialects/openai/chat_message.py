"""An assistant's message, put together from a predictor's chunks. It does no I/O.

The protocol cannot take back what has gone out. So when the predictor starts again, its second run is compared with
what was sent, and only what goes beyond that is new.
"""

import json
import os
from collections import defaultdict
from typing import Any, Literal, TypeAlias

import msgspec
from msgspec import UNSET, Struct, UnsetType

from pipeline.http.dialects.openai.errors import ApiError
from pipeline.http.dialects.openai.outputs import Usage, shaped, wrong_shape
from pipeline.http.dialects.openai.reply_options import ReplyOptions

Delta: TypeAlias = dict[str, Any]
_Key: TypeAlias = str | tuple[int, str]
"""A field of text, or a tool call's index and its `name` or `arguments`."""

_OUTPUT = "a text, a stream of texts, or a dict with `content` or `tool_calls`"
_CHUNK = "chunks that are texts, or dicts that are a `delta`"


class _Function(Struct):
    name: str | None = None
    arguments: str | dict[str, Any] | None = None


class _ToolCall(Struct):
    function: _Function | None = None
    index: int | None = None
    id: str | None = None


class _Output(Struct):
    content: str | UnsetType | None = UNSET
    tool_calls: list[_ToolCall] | UnsetType | None = UNSET
    finish_reason: Literal["stop", "length", "tool_calls", "content_filter"] | UnsetType | None = UNSET
    usage: Usage | UnsetType | None = UNSET


class Message:
    def __init__(self, options: ReplyOptions) -> None:
        self.finish_reason: str | None = None
        self.usage = Usage()
        self._options = options
        self._sent: dict[_Key, bytearray] = {}
        self._places: dict[_Key, int] = defaultdict(int)
        """How far the predictor's present run has come in each."""
        self._call_ids: dict[int, str] = {}

    def start_again(self) -> None:
        self._places.clear()

    def add(self, chunk: object) -> Delta:
        """Returns what is new in it. Raises ApiError if it contradicts what came before."""
        if isinstance(chunk, str):
            return {"content": new} if (new := self._extend("content", chunk)) else {}
        fields = dict(shaped(chunk, dict[str, Any], self._options, _CHUNK))
        calls = shaped(fields.pop("tool_calls", None), list[_ToolCall] | None, self._options, _CHUNK) or ()
        fields.pop("role", None)
        texts = shaped(fields, dict[str, str | None], self._options, _CHUNK)
        delta: Delta = {name: new for name, text in texts.items() if text and (new := self._extend(name, text))}
        new_calls = [part for at, call in enumerate(calls) if (part := self._add_call(at, call))]
        return delta | ({"tool_calls": new_calls} if new_calls else {})

    def conclude(self, value: object) -> list[Delta]:
        """Takes the job's output, and returns what it has beyond the chunks that were added."""
        if isinstance(value, list):  # All the chunks, perhaps of a stage whose events were not for the caller.
            self.start_again()
            deltas = list(map(self.add, value))
        else:
            output = shaped(value if isinstance(value, dict) else {"content": value}, _Output, self._options, _OUTPUT)
            if value is None or output == _Output():
                raise wrong_shape(self._options, _OUTPUT, "it is None, or a dict with none of the protocol's fields")
            self.finish_reason, self.usage = output.finish_reason or None, output.usage or Usage()
            deltas = [self._rest_of(output)]
        if any(self._places[key] < len(sent) for key, sent in self._sent.items()):
            raise _contradiction()
        self.finish_reason = self.finish_reason or ("tool_calls" if self._call_ids else "stop")
        return list(filter(None, deltas))

    def whole(self) -> dict[str, Any]:
        texts = {key: sent.decode() for key, sent in self._sent.items()}
        message: dict[str, Any] = {"role": "assistant", "content": None if self._call_ids else ""}
        message |= {key: text for key, text in texts.items() if isinstance(key, str)}
        if self._call_ids:
            message["tool_calls"] = [
                {
                    "id": id,
                    "type": "function",
                    "function": {part: texts.get((at, part), "") for part in ("name", "arguments")},
                }
                for at, id in sorted(self._call_ids.items())
            ]
        return message

    def _rest_of(self, output: _Output) -> Delta:
        """An output that differs from its own chunks, as a tidied one does, comes too late to change them."""
        rest: Delta = {}
        sent, place = self._sent.get("content", b""), self._places["content"]
        if output.content and (content := output.content.encode()).startswith(sent[:place]):
            rest["content"] = content[place:].decode()
        if output.tool_calls and not any(place for key, place in self._places.items() if isinstance(key, tuple)):
            rest["tool_calls"] = msgspec.to_builtins(output.tool_calls)
        return self.add(rest)

    def _add_call(self, position: int, call: _ToolCall) -> Delta:
        index, function = position if call.index is None else call.index, call.function or _Function()
        arguments = json.dumps(function.arguments) if isinstance(function.arguments, dict) else function.arguments
        given = {"name": function.name, "arguments": arguments}
        parts = {part: new for part, text in given.items() if text and (new := self._extend((index, part), text))}
        if index in self._call_ids:  # A second run may make up another id, and the first stays.
            return {"index": index, "function": parts} if parts else {}
        id = self._call_ids[index] = call.id or f"call_{os.urandom(12).hex()}"
        return {"index": index, "id": id, "type": "function", "function": {"arguments": "", **parts}}

    def _extend(self, key: _Key, text: str) -> str:
        sent, place, data = self._sent.setdefault(key, bytearray()), self._places[key], text.encode()
        repeated = min(len(sent) - place, len(data))
        if repeated and sent[place : place + repeated] != data[:repeated]:
            raise _contradiction()
        sent += data[repeated:]
        self._places[key] = place + len(data)
        return data[repeated:].decode()


def has_whole_message(value: object) -> bool:
    """Otherwise it is an `End` that adds only such fields as `usage` to its chunks."""
    return not isinstance(value, dict) or "content" in value


def _contradiction() -> ApiError:
    detail = "The model had to start again, and its second answer differs from what was sent; send the request again."
    return ApiError(500, detail, code="stream_diverged")
