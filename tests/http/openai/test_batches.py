"""Files of requests, from their upload to the files of their results."""

import codecs
import contextlib
import json
import sqlite3

import openai
import pytest
from msgspec import msgpack

from tests import postgres
from tests.http.harness import unique
from tests.http.openai.models import EMBEDDINGS, all_ready, client_of, embed, refused, write_models
from tests.index.postgres.relay import Relay
from tests.served import run_command, until, write_folder

ROUTE = "/v1/embeddings"
LONE = {"task": "embeddings", "stages": {"default": {"batch_size": 16}}}


def line(id, text="abc", url=ROUTE, **body):
    return json.dumps(
        {"custom_id": str(id), "method": "POST", "url": url, "body": {"model": "embed", "input": text} | body}
    )


def upload(client, content):
    content = content if isinstance(content, bytes) else "\n".join(content).encode()
    return client.files.create(file=("in.jsonl", content), purpose="batch")


def start(client, content, endpoint=ROUTE, **more):
    return client.batches.create(
        input_file_id=upload(client, content).id, endpoint=endpoint, completion_window="24h", **more
    )


def ended(client, batch):
    until(lambda: client.batches.retrieve(batch.id).status in ("completed", "failed", "cancelled", "expired"))
    return client.batches.retrieve(batch.id)


def lines_of(client, id):
    if id is None:
        return []
    content = client.files.content(id).content
    assert client.files.retrieve(id).bytes == len(content)
    return list(map(json.loads, content.splitlines()))


@pytest.mark.both_indexes
def test_a_batch_from_its_upload_to_its_two_files(client):
    lines = [
        line("a"),
        "",
        line("b", "refuse"),
        line("c", ["x", "counted"]),
        line("d", [1]),
        line("e", model="talk"),
        line("f", "fail f"),
    ]
    batch = ended(client, start(client, lines, metadata={"night": "1"}))

    assert (batch.status, batch.metadata, batch.errors) == ("completed", {"night": "1"}, None)
    assert batch.request_counts.model_dump() == {"total": 6, "completed": 2, "failed": 4}
    assert batch.created_at <= batch.in_progress_at <= batch.completed_at < batch.expires_at
    first, second = lines_of(client, batch.output_file_id)
    alone = embed(client, "abc").model_dump()
    assert (first["custom_id"], first["error"], first["response"]["status_code"], first["response"]["body"]) == (
        "a",
        None,
        200,
        alone,
    )
    assert second["response"]["body"]["usage"]["total_tokens"] == 7
    assert [
        (own["custom_id"], own["response"]["status_code"], own["response"]["body"]["error"]["message"][:7])
        for own in lines_of(client, batch.error_file_id)
    ] == [("b", 400, "Line 3:"), ("d", 400, "Line 5:"), ("e", 404, "Line 6:"), ("f", 500, "Line 7:")]
    assert client.files.content(batch.input_file_id).text == "\n".join(lines)


def test_a_batch_of_chats_goes_to_the_model_of_its_first_line(client):
    def chat(id, steps, **more):
        messages = [{"role": "user", "content": f"{unique()} {json.dumps(steps)}"}]
        return line(id, None, "/v1/chat/completions", model="talk", messages=messages, **more)

    lines = [chat(1, ["a", "b"]), chat(2, ["c", ["end", {"finish_reason": "length"}]]), chat(3, ["d"], stream=True)]
    batch = ended(client, start(client, lines, "/v1/chat/completions"))
    choices = [own["response"]["body"]["choices"][0] for own in lines_of(client, batch.output_file_id)]
    assert [(own["message"]["content"], own["finish_reason"]) for own in choices] == [("ab", "stop"), ("c", "length")]
    assert lines_of(client, batch.error_file_id)[0]["response"]["body"]["error"]["param"] == "stream"
    with refused(openai.BadRequestError, "endpoint", match="is for talk"):
        start(client, lines)


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: codecs.BOM_UTF8 + text.replace("\n", "\r\n\r\n").encode() + b"\r\n  \r\n",
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", "\n\ufeff").encode(),
    ],
)
def test_files_as_people_save_them(client, saved):
    text = "\n".join([line(1), line(2, "é\u2028").replace("\\u2028", "\u2028").replace("\\u00e9", "é")])
    batch = ended(client, start(client, saved(text)))
    assert [own["response"]["body"]["data"][0]["embedding"][0] for own in lines_of(client, batch.output_file_id)] == [
        3,
        2,
    ]


@pytest.mark.both_indexes
def test_each_bad_line_is_reported_with_its_number_and_nothing_runs(server, client):
    lines = [line(1, f"note {(name := unique())}"), "", "{", line(1), line(2, url="/v1/rerank"), "[]", line("")]
    batch = ended(client, start(client, "\n".join(lines).encode() + b'\n{"custom_id": "\xe9"}'))
    assert (batch.status, batch.output_file_id, server.notes(f"embed/{name}")) == ("failed", None, [])
    assert [(error.line, error.code) for error in batch.errors.data] == [
        (3, "invalid_json_line"),
        (4, "duplicate_custom_id"),
        (5, "invalid_url"),
        (6, "invalid_json_line"),
        (7, "invalid_request"),
        (8, "invalid_json_line"),
    ]


@pytest.mark.parametrize(("count", "code"), [(0, "empty_file"), (50_001, "too_many_requests")])
def test_a_file_with_too_few_or_too_many_requests(client, count, code):
    assert [error.code for error in ended(client, start(client, map(line, range(count)))).errors.data] == [code]


@pytest.mark.both_indexes
def test_cancelling_keeps_what_has_run_and_accounts_for_the_rest(server, client):
    hold = unique()
    batch = start(client, [*map(line, range(20)), *(line(n, f"hold {hold}") for n in range(20, 3000))])
    try:
        until(lambda: client.batches.retrieve(batch.id).request_counts.completed == 20)
        assert client.files.delete(batch.input_file_id).deleted
        assert client.batches.cancel(batch.id).status == "cancelling"
        batch = ended(client, batch)
    finally:
        server.release(f"embed/{hold}")
    assert (batch.status, len(lines_of(client, batch.output_file_id))) == ("cancelled", 20)
    errors = [(own["custom_id"], own["error"]["code"]) for own in lines_of(client, batch.error_file_id)]
    assert errors == [(str(n), "batch_cancelled") for n in range(20, 3000)]
    with refused(openai.ConflictError, code="batch_has_ended"):
        client.batches.cancel(ended(client, start(client, [line(1)])).id)


@pytest.mark.both_indexes
def test_lists_page_and_a_team_sees_only_its_own(serve, tmp_path):
    teams = {name: {"keys": [name]} for name in ("red", "blue")}
    server = serve(folder=write_models(tmp_path / "top", ["embed", "rank"], api_keys=["plain"], teams=teams))
    all_ready(server)
    ranking = line(1, None, "/v1/rerank", model="rank", query="a", documents=["a"])
    with client_of(server, "red") as red, client_of(server, "blue") as blue, client_of(server, "plain") as plain:
        batches = [
            ended(red, start(red, *own)) for own in [([line(1)],), ([ranking], "/v1/rerank")] * 2 + [([line(1)],)]
        ]
        ids, uploads = [own.id for own in batches], [own.input_file_id for own in batches]
        assert [own.request_counts.completed for own in batches] == [1] * 5
        assert (len((page := red.batches.list(limit=2)).data), page.has_more) == (2, True)
        assert [own.id for own in page] == [own.id for own in plain.batches.list()] == ids[::-1]
        assert [own.id for own in red.files.list(limit=2, purpose="batch", order="asc")] == uploads
        assert len(list(red.files.list(limit=3))) == 10

        assert list(blue.batches.list()) == list(blue.files.list()) == []
        calls = [(call, ids[0]) for call in (blue.batches.retrieve, blue.batches.cancel)]
        for call in (blue.files.retrieve, blue.files.content, blue.files.delete):
            calls += [(call, uploads[0]), (call, batches[0].output_file_id)]
        calls.append(
            (lambda id: blue.batches.create(input_file_id=id, endpoint=ROUTE, completion_window="24h"), uploads[0])
        )
        for call, id in calls:
            with refused(openai.NotFoundError):
                call(id)

        for id in (*uploads, batches[0].output_file_id):
            red.files.delete(id)
            with refused(openai.NotFoundError):
                red.files.content(id)
    until(lambda: not list(server.folder.glob("*/.pipeline/spool/*")), "the files to go")


def test_a_model_whose_database_is_silent_holds_up_no_batch_of_another(serve, tmp_path):
    top = write_models(tmp_path / "top", ["embed", "rank"])
    ranking = line(1, None, "/v1/rerank", model="rank", query="a", documents=["a"])
    with contextlib.closing(Relay(postgres.shared().url_for(tmp_path))) as relay:
        (top / "embed" / "config.yaml").write_text(f"task: embeddings\nindex: {relay.url}\n")
        server = all_ready(serve(folder=top))
        with client_of(server, max_retries=0) as client:
            out_of_reach = upload(client, [line(1)])
            relay.is_silent = True
            assert ended(client, start(client, [ranking], "/v1/rerank")).request_counts.completed == 1
            assert server.http.get(f"/v1/files/{out_of_reach.id}").status_code == 503
        server.kill()


@pytest.mark.both_indexes
def test_a_batch_is_fed_as_room_allows_and_leaves_room_for_live_callers(serve):
    server = serve(EMBEDDINGS, config=LONE | {"limits": {"queued": 40}, "keep_results": "1ms"})
    with client_of(server) as client:
        batch = start(client, [line(0, "hold first"), *(line(n, "note order", user="batch") for n in range(1, 300))])
        server.wait_until_held("first")
        server.submit(["note order"] * 10, params={"user": "live"})
        server.release("first")
        assert ended(client, batch).request_counts.completed == 300
    assert [own["user"] for own in server.notes("order")].index("live") < 16


@pytest.mark.slow
@pytest.mark.both_indexes
def test_after_sigkill_each_line_has_exactly_one_result(serve):
    holds = {700: "hold 700", 2600: "hold 2600"}
    server = serve(EMBEDDINGS, config=LONE)
    with client_of(server) as client:
        batch = start(client, [line(n, holds.get(n, "refuse" if n % 100 == 1 else "x" * (n % 9))) for n in range(3000)])
    for place in holds:
        server.wait_until_held(str(place))
        server.kill()
        server.release(str(place))
        server = serve(ready=False)
    with client_of(server.wait_until_ready()) as client:
        batch = ended(client, batch)
        good, bad = lines_of(client, batch.output_file_id), lines_of(client, batch.error_file_id)
    assert [int(own["custom_id"]) for own in bad] == list(range(1, 3000, 100))
    lengths = [(int(own["custom_id"]), own["response"]["body"]["data"][0]["embedding"][0]) for own in good]
    assert lengths == [(n, len(holds.get(n, "")) or n % 9) for n in range(3000) if n % 100 != 1]


def test_refusals(client):
    with refused(openai.BadRequestError, "purpose"):
        client.files.create(file=("a", b"a"), purpose="fine-tune")
    with refused(openai.BadRequestError, "endpoint"):
        start(client, [line(1)], "/v1/responses")
    results = ended(client, start(client, [line(1)])).output_file_id
    with refused(openai.BadRequestError, "input_file_id"):
        client.batches.create(input_file_id=results, endpoint=ROUTE, completion_window="24h")


def test_no_line_runs_on_a_model_that_it_does_not_name_or_holds_up_the_others(client):
    for model, kind in (("embde", openai.NotFoundError), (None, openai.BadRequestError)):
        with refused(kind, "model", "model_not_found"):
            start(client, [line(1, model=model), line(2)])
    assert ended(client, start(client, ["{"], "/v1/chat/completions")).errors.data[0].line == 1
    batch = ended(client, start(client, [line(1), line(2, model=None), line(3, dimensions=10**20)]))
    errors = [own["response"]["body"]["error"]["param"] for own in lines_of(client, batch.error_file_id)]
    assert errors == ["model", "dimensions"]


@pytest.mark.slow
def test_the_batch_of_a_team_that_is_removed_stops(serve):
    config = LONE | {"api_keys": ["plain"]}
    server = serve(EMBEDDINGS, config=config | {"teams": {"red": {"keys": ["red"], "rate_limit": "100/s"}}})
    with client_of(server, "red") as red, client_of(server, "plain") as plain:
        batch = start(red, map(line, range(6000)))  # At that rate, they would take a minute.
        write_folder(server.folder, config=config)
        assert run_command("reload", server.folder).returncode == 0
        assert lines_of(plain, ended(plain, batch).error_file_id)[-1]["response"]["status_code"] == 403


@pytest.mark.sqlite_only
@pytest.mark.slow
def test_a_batch_whose_day_is_over_accounts_for_every_line(serve):
    server = serve(EMBEDDINGS, config=LONE)
    with client_of(server) as client:
        batch = start(client, [line(0, "refuse"), *(line(n, "hold long") for n in range(16, 2500))])
        server.wait_until_held("long")
    server.kill()
    with contextlib.closing(sqlite3.connect(server.folder / ".pipeline/index.db")) as index, index:
        [(stored,)] = index.execute("SELECT content FROM file_runs")
        index.execute(
            "UPDATE file_runs SET content = ?", [msgpack.encode(msgpack.decode(stored) | {"expires_at": 1.0})]
        )
    with client_of(serve()) as client:
        batch = ended(client, batch)
        errors = lines_of(client, batch.error_file_id)
    assert (batch.status, len(errors)) == ("expired", 2485)
    assert {own["error"]["code"] for own in errors[1:]} == {"batch_expired"}
