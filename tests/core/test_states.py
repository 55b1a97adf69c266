import pytest

from pipeline.core.states import SERVER_DEATHS, Cause, Code, Failure, Loss, State, Suspicion, after_loss


@pytest.mark.parametrize("cause", [Cause.STOPPED, Cause.SILENT])
@pytest.mark.parametrize("before", [Suspicion(), Suspicion(True, 2, 9)])
def test_a_blameless_loss_changes_nothing(cause, before):
    assert after_loss(before, Loss(cause), ran_alone=True, attempts=1) == before


@pytest.mark.parametrize("cause", [Cause.CRASHED, Cause.OUT_OF_MEMORY, Cause.TIMEOUT])
def test_a_fault_in_company_only_makes_a_suspect(cause):
    assert after_loss(Suspicion(), Loss(cause), ran_alone=False, attempts=1) == Suspicion(True)


@pytest.mark.parametrize(
    ("cause", "used", "code"),
    [
        (Cause.TIMEOUT, 0, Code.STAGE_TIMEOUT),
        (Cause.CRASHED, 2, Code.WORKER_CRASHED),
        (Cause.OUT_OF_MEMORY, 2, Code.OUT_OF_MEMORY),
        (Cause.CRASHED, 7, Code.WORKER_CRASHED),  # The setting was lowered meanwhile.
    ],
)
def test_a_last_fault_alone_fails_the_input_and_says_what_happened(cause, used, code):
    failure = after_loss(Suspicion(True, used), Loss(cause, "did this"), ran_alone=True, attempts=3)
    assert failure.code is code
    assert failure.message.endswith("the worker did this")


def test_a_crash_alone_uses_an_attempt_and_ends_a_row_of_server_deaths():
    assert after_loss(Suspicion(True, 1, 9), Loss(Cause.CRASHED), ran_alone=True, attempts=3) == Suspicion(True, 2, 0)


def test_server_deaths_use_no_attempts_and_the_tenth_fails_the_input():
    fate, death = Suspicion(attempts=2), Loss(Cause.SERVER_DIED)
    for deaths in range(1, SERVER_DEATHS):
        fate = after_loss(fate, death, ran_alone=True, attempts=3)
        assert fate == Suspicion(True, 2, deaths)
    assert after_loss(fate, death, ran_alone=True, attempts=3).code is Code.WORKER_CRASHED


def test_every_code_but_two_means_failed():
    states = {code: Failure(code, "").state for code in Code}
    assert (states.pop(Code.QUEUE_TIMEOUT), states.pop(Code.CANCELLED)) == (State.TIMED_OUT, State.CANCELLED)
    assert set(states.values()) == {State.FAILED}
