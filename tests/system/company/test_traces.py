"""Traces, as a collector gets them."""

import contextlib

import pytest

from pipeline.tracing import switch
from tests.collector import Collector
from tests.http.harness import FIRST, SECOND, connect, held, post, read_reply
from tests.served import ECHO, until

TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
OWN_SPANS = """
from opentelemetry import trace

tracer = trace.get_tracer("model")

{kind} predictor(inputs):
    with tracer.start_as_current_span("tokenise"):
        return inputs
"""


def traceparent(flags="01", trace=TRACE):
    return {"traceparent": f"00-{trace}-{PARENT}-{flags}"}


def attributes(span):
    return {one.key: getattr(one.value, one.value.WhichOneof("value")) for one in span.attributes}


@pytest.fixture
def collector():
    with contextlib.closing(Collector()) as collector:
        collector.env["OTEL_BSP_SCHEDULE_DELAY"] = "50"
        yield collector


def named(collector, name, count=1):
    return until(lambda: len(found := [span for span in collector.spans if span.name == name]) >= count and found, name)


@pytest.mark.parametrize(
    ("kind", "concurrency"),
    [pytest.param("def", 1, marks=pytest.mark.both_indexes), pytest.param("async def", 4, marks=pytest.mark.slow)],
)
def test_a_job_is_a_trace_under_its_callers_with_the_predictors_own_spans(serve, collector, kind, concurrency):
    config = {"stages": {"predictor_2": {"concurrency": concurrency}}}
    server = serve(ECHO, OWN_SPANS.format(kind=kind), config=config, example=["x"], env=collector.env)
    with connect(
        server, post("/predict", ["private words"], f"traceparent: 00-{TRACE}-{PARENT}-01", "tracestate: a=b")
    ) as peer:
        id = read_reply(peer).json()["id"]
    until(lambda: len(collector.spans) >= 8, "every span")
    spans = {span.name: span for span in collector.spans}
    names = {span.span_id: name for name, span in spans.items()} | {bytes.fromhex(PARENT): "caller"}
    assert {name: names[span.parent_span_id] for name, span in spans.items()} == {
        "job": "caller",
        **{f"{step} predictor_{stage}": "job" for step in ("wait", "run") for stage in (1, 2)},
        **{f"call predictor_{stage}": f"run predictor_{stage}" for stage in (1, 2)},
        "tokenise": "call predictor_2",
    }
    assert {(span.trace_id.hex(), span.trace_state) for span in collector.spans} <= {(TRACE, "a=b"), (TRACE, "")}
    assert attributes(spans["job"]) == {"pipeline.job.id": id, "pipeline.job.status": "succeeded"}
    steps = [spans[f"{step} predictor_{stage}"] for stage in (1, 2) for step in ("wait", "run")]
    starts = [span.start_time_unix_nano // 10**8 for span in (spans["job"], *steps)]
    assert starts[0] <= starts[-1] <= spans["job"].end_time_unix_nano // 10**8
    assert {attributes(group.resource)["service.name"] for group in collector.groups} == {"predictor-pipeline"}
    assert b"private words" not in b"".join(collector.bodies)


@pytest.mark.both_indexes
def test_a_batch_of_several_jobs_links_to_each_and_a_failure_tells_nothing_of_its_input(serve, collector):
    server = serve(FIRST, config={"stages": {"default": {"batch_size": 8}}}, env=collector.env)
    with held(server):
        good, bad = server.submit([1]), server.submit([{"fail": "private words"}])
    assert [server.result(id)["status"] for id in (good, bad)] == ["succeeded", "failed"]
    server.release("mended")
    server.http.post(f"/jobs/{bad}/retry")
    jobs = {
        (attributes(span)["pipeline.job.id"], attributes(span)["pipeline.job.status"]): span
        for span in named(collector, "job", 4)
    }
    [batch] = [span for span in named(collector, "call predictor_1", 3) if len(span.links) == 2]
    runs = {span.span_id: span for span in named(collector, "run predictor_1", 4)}
    assert {runs[link.span_id].parent_span_id for link in batch.links} == {
        jobs[good, "succeeded"].span_id,
        jobs[bad, "failed"].span_id,
    }
    assert {attributes(runs[link.span_id]).get("error.type") for link in batch.links} == {None, "predictor_error"}
    assert (batch.parent_span_id, jobs[bad, "failed"].status.code) == (b"", 2)
    assert jobs[bad, "succeeded"].parent_span_id == jobs[bad, "failed"].span_id
    assert b"private words" not in b"".join(collector.bodies)


def test_an_input_that_fails_in_the_middle_of_a_stream_marks_its_run(serve, collector):
    source = "def predictor(inputs):\n    yield 0, 'chunk'\n    yield 0, KeyError()\n    yield 1, 'chunk'\n"
    serve(source, config={"stages": {"default": {"batch_size": 2}}}, env=collector.env).predict([1, 2])
    [run] = named(collector, "run predictor_1")
    assert attributes(run)["error.type"] == "predictor_error"


@pytest.mark.slow
def test_a_malformed_traceparent_is_ignored_and_an_unsampled_one_is_heeded(serve, collector):
    server = serve(OWN_SPANS.format(kind="def"), env=collector.env)
    malformed = [
        "",
        "nonsense",
        f"00-{'0' * 32}-{PARENT}-01",
        f"ff-{TRACE}-{PARENT}-01",
        f"00-{TRACE}-{PARENT}",
        "\xe9" * 55,
    ]
    for value in [traceparent("00")["traceparent"], *malformed]:
        reply = server.http.post("/predict", json={"inputs": [1]}, headers={"traceparent": value.encode("latin-1")})
        assert reply.status_code == 200
    jobs = named(collector, "job", len(malformed))
    assert {span.parent_span_id for span in jobs} == {b""}
    named(collector, "tokenise", len(malformed))
    assert (
        len({span.trace_id for span in collector.spans} - {bytes.fromhex(TRACE)})
        == len({span.trace_id for span in collector.spans})
        == len(malformed)
    )


@pytest.mark.slow
def test_a_job_is_traced_across_a_crash_and_through_a_remote_worker(serve, standalone, collector):
    env = collector.env | {"OTEL_TRACES_SAMPLER": "parentbased_always_off", "OTEL_SERVICE_NAME": "ours"}
    config = {"worker_keys": ["key"], "stages": {"predictor_2": {"workers": 0}}}
    server = serve(FIRST, SECOND, config=config, env=env, ready=False)
    server.submit(["not sampled"])
    server.http.post("/jobs", json={"inputs": [1]}, headers=traceparent())
    server.kill()
    server = serve(env=env, ready=False)
    standalone.on_index(server.folder, "predictor_2", "--connect", server.url, env=env | {"PIPELINE_WORKER_KEY": "key"})
    [call], [run], [job] = (named(collector, name) for name in ("call predictor_2", "run predictor_2", "job"))
    assert (call.parent_span_id, run.parent_span_id, job.trace_id.hex()) == (run.span_id, job.span_id, TRACE)
    assert {attributes(group.resource)["service.name"] for group in collector.groups} == {"ours"}


@pytest.mark.slow
def test_a_collector_that_never_answers_holds_up_no_job_and_no_stop(serve, collector):
    collector.answers.clear()
    server = serve(
        ECHO, env=collector.env | {"OTEL_EXPORTER_OTLP_TIMEOUT": "3600", "OTEL_BSP_EXPORT_TIMEOUT": "3600000"}
    )
    until(lambda: server.predict([1])["outputs"] != [1] or len(collector.bodies) == 2, "both processes to be stuck")
    assert [server.predict([value])["outputs"] for value in range(20)] == [[value] for value in range(20)]
    assert server.stop() == 0


@pytest.mark.parametrize(
    "env", [{"OTEL_SDK_DISABLED": "true"}, {"OTEL_TRACES_EXPORTER": "none"}, {"OTEL_EXPORTER_OTLP_ENDPOINT": ""}]
)
def test_the_standard_variables_turn_it_off(monkeypatch, env):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", "http://127.0.0.1:9")
    assert switch.is_on()
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    assert switch.start_export("") is None


def test_a_missing_library_is_named_and_stops_nothing(serve, collector, tmp_path):
    (tmp_path / "without").mkdir()
    (tmp_path / "without" / "sitecustomize.py").write_text("import sys\nsys.modules['opentelemetry'] = None\n")
    server = serve(ECHO, env=collector.env | {"PYTHONPATH": str(tmp_path / "without")})
    assert server.predict([1])["outputs"] == [1]
    assert server.wait_for_log("no job is traced, .* Install the extra `otel`")
