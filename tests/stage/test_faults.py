import errno

import pytest

from pipeline.stage.faults import describe, is_out_of_memory


def caused(error, cause):
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    "error",
    [
        MemoryError(),
        OSError(errno.ENOMEM, "Cannot allocate memory"),
        type("OutOfMemoryError", (RuntimeError,), {})(),
        RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED"),
        Exception("[ONNXRuntimeError] : 6 : Failed to allocate memory for requested buffer"),
        caused(ValueError("the model failed"), MemoryError()),
    ],
)
def test_a_lack_of_memory_is_recognised(error):
    assert is_out_of_memory(error)


@pytest.mark.parametrize(
    "error", [ValueError("cannot parse 'out of memory'"), OSError("out of memory"), RuntimeError()]
)
def test_other_errors_are_not_taken_for_it(error):
    assert not is_out_of_memory(error)


def test_an_error_that_is_its_own_cause_is_no_trap():
    error = RuntimeError()
    assert not is_out_of_memory(caused(error, error))


def test_a_long_message_is_cut():
    assert describe(ValueError("x" * 1_000_000)) == "ValueError: " + "x" * 1988
