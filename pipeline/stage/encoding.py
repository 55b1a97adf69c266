"""A predictor's values, to and from their encoded form."""

import contextlib
import io
import pickle
import sys
from collections.abc import Mapping
from typing import Any

import msgspec

from pipeline.core.values import INLINE, JSON, MSGPACK, Encoded, Pieces, Stored, decode_portable, tagged

_PICKLE = 0x80
_PLAIN = frozenset({str, int, float, bool, bytes, type(None)})
_HEADROOM = b"\x91" * 64  # Lists within lists: the HTTP process writes an output from deeper in its stack.


def decode(stored: Stored | Pieces) -> Any:
    """Each call makes a value of its own, so a predictor that changes its input spoils nothing."""
    if isinstance(stored, bytes):
        return pickle.loads(stored) if stored[0] == _PICKLE else decode_portable(stored)
    pieces: Pieces = [memoryview(bytearray(piece)) for piece in stored] if isinstance(stored, list) else stored.load()
    return pickle.loads(pieces[0], buffers=pieces[1:]) if pieces[0][0] == _PICKLE else decode_portable(pieces)


def for_next_stage(value: object) -> Encoded:
    """Large buffers are not copied: the result points into them until it is written."""
    if type(value) in _PLAIN:
        return pickle.dumps(value, 5)
    large: Pieces = []

    def stays_inside(buffer: pickle.PickleBuffer) -> bool:
        raw = buffer.raw()
        if len(raw) >= INLINE:
            large.append(raw)
        return len(raw) < INLINE

    stream = io.BytesIO()
    _Pickler(stream, 5, buffer_callback=stays_inside).dump(value)
    return [stream.getvalue(), *large] if large else stream.getvalue()


def snapshot(value: Encoded) -> Encoded:
    """A copy that the predictor's next call cannot change, should it write to the same buffers again."""
    return value if isinstance(value, bytes) else list(map(bytes, value))


def for_caller(value: object) -> Encoded:
    """Raises unless a caller can have the value as JSON too."""
    try:
        body = msgspec.msgpack.encode(value, enc_hook=_plain_form)
    except OverflowError:
        body = msgspec.json.encode(value, enc_hook=_plain_form)
        msgspec.json.decode(b"[" * len(_HEADROOM) + body + b"]" * len(_HEADROOM))
        return tagged(JSON, body)
    if type(value) not in _PLAIN and not _is_numeric_array(value):
        msgspec.json.encode(msgspec.msgpack.decode(_HEADROOM + body))
    return tagged(MSGPACK, body)


def _is_numeric_array(value: object) -> bool:
    return getattr(getattr(value, "dtype", None), "kind", None) in ("f", "i", "u", "b")


def _plain_form(value: Any) -> Any:
    if hasattr(value, "tolist"):  # Arrays, tensors and their scalars.
        listed = value.tolist()
        return float(value) if type(listed) is type(value) else listed  # A long double gives itself back.
    if hasattr(value, "model_dump"):  # pydantic
        return value.model_dump()
    for plain in (float, int):
        if isinstance(value, plain):
            return plain(value)
    if isinstance(value, str):
        return "".join(value)
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"a value of type {type(value).__qualname__} has no JSON form")


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """numpy and torch are recognised if the predictor has imported them."""
        if type(value) is getattr(sys.modules.get("numpy"), "ndarray", None):
            # A pickle remembers that an array was read-only, and the next stage expects to write.
            return (value if value.flags.writeable else value.copy()).__reduce_ex__(5)
        if isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ())):
            return _reduce_tensor(value, sys.modules["torch"])
        return NotImplemented


def _reduce_tensor(tensor: Any, torch: Any) -> Any:
    # torch pickles a view's whole storage, so each row of a batch would carry all the others.
    if type(tensor) is torch.Tensor and not tensor.is_quantized:
        with contextlib.suppress(TypeError, RuntimeError):  # On a device, sparse, or without numpy.
            plain = tensor.detach()
            if plain.is_floating_point():  # numpy lacks bfloat16 and the 8-bit types, but can carry their bits.
                plain = plain.view(getattr(torch, f"int{8 * plain.element_size()}"))
            return _tensor_from, (plain.numpy(), tensor.dtype, tensor.requires_grad)
    own = tensor.detach().clone().requires_grad_(tensor.requires_grad)
    if type(own) is not type(tensor):
        return NotImplemented
    vars(own).update(vars(tensor))
    return own.__reduce_ex__(5)


def _tensor_from(array: Any, dtype: Any, requires_grad: bool) -> Any:
    return __import__("torch").from_numpy(array).view(dtype).requires_grad_(requires_grad)
