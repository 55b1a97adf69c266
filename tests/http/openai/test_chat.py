"""Chat, whole and streamed, and what a caller sees when the model fails in the middle."""

import json

import openai
import pytest

from tests.http.harness import unique
from tests.http.openai.models import CHAT, client_of, notes, refused
from tests.served import until
from tests.workers import KEY

USAGE = {"prompt_tokens": 3, "completion_tokens": 2}
TOOL = {"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}


def ask(client, *steps, name=None, **more):
    messages = [{"role": "user", "content": f"{name or unique()} {json.dumps(steps)}"}]
    return client.chat.completions.create(**{"model": "talk", "messages": messages} | more)


def text_of(chunks):
    return "".join(chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices)


def arguments(text, **first):
    return {"tool_calls": [{"index": 0, "function": {"arguments": text, **first}}]}


@pytest.mark.parametrize(
    ("steps", "reason", "tokens"),
    [
        (["Hel", {"content": "lo"}], "stop", 0),
        ([["end", "Hello"]], "stop", 0),
        (["Hel", ["end", "Hello"]], "stop", 0),
        (["Hel", "lo", ["end", {"usage": USAGE, "finish_reason": "length"}]], "length", 5),
        ([["end", {"content": "Hello", "usage": USAGE}]], "stop", 5),
    ],
)
@pytest.mark.both_indexes
def test_each_way_to_give_a_text_whole_and_streamed(client, steps, reason, tokens):
    reply = ask(client, *steps)
    [choice] = reply.choices
    assert (choice.message.content, choice.finish_reason, reply.usage.total_tokens) == ("Hello", reason, tokens)

    *chunks, last = ask(client, *steps, stream=True, stream_options={"include_usage": True})
    assert (text_of(chunks), last.choices, last.usage.total_tokens) == ("Hello", [], tokens)
    assert [chunk.choices[0].delta.role for chunk in chunks] == ["assistant"] + [None] * (len(chunks) - 1)
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + [reason]


def test_a_stream_has_only_data_lines_and_no_usage_unless_asked(server):
    request = {"model": "talk", "stream": True, "messages": [{"role": "user", "content": f'{unique()} ["a\\n\\nb"]'}]}
    *events, done, end = server.http.post("/v1/chat/completions", json=request).text.split("\n\n")
    assert (done, end) == ("data: [DONE]", "")
    assert ["usage" in json.loads(event.removeprefix("data: ")) for event in events] == [False, False]


def test_only_the_last_stage_speaks_to_the_caller(serve):
    server = serve(
        CHAT, "def predictor(inputs):\n    return [''.join(own).upper() for own in inputs]", config={"task": "chat"}
    )
    with client_of(server) as client:
        assert text_of(ask(client, "a", "b", stream=True)) == ask(client, "a", "b").choices[0].message.content == "AB"


@pytest.mark.parametrize(
    "steps",
    [
        [["end", {"tool_calls": [{"function": {"name": "weather", "arguments": {"city": "Oslo"}}}]}]],
        [arguments("", name="weather"), arguments('{"city": '), arguments('"Oslo"}')],
    ],
)
def test_tool_calls(client, steps):
    messages = [{"role": "user", "content": f"{unique()} {json.dumps(steps)}"}]
    with client.chat.completions.stream(model="talk", messages=messages, tools=[TOOL]) as stream:
        streamed = stream.get_final_completion()
    for reply in (streamed, ask(client, *steps, tools=[TOOL])):
        [call] = reply.choices[0].message.tool_calls
        assert (call.function.name, json.loads(call.function.arguments)) == ("weather", {"city": "Oslo"})
        assert (call.id[:5], reply.choices[0].finish_reason) == ("call_", "tool_calls")


@pytest.mark.slow
def test_a_long_list_of_tools_reaches_a_worker_on_another_machine(serve, standalone):
    server = serve(
        CHAT, config={"task": "chat", "worker_keys": [KEY], "stages": {"default": {"workers": 0}}}, ready=False
    )
    worker = standalone.remote(server, "predictor_1")
    tools = [TOOL | {"function": {"name": f"tool_{n}", "description": "x" * 8000}} for n in range(128)]
    with client_of(server.wait_until_ready()) as client:
        assert ask(client, "a", name="tools", tools=tools, temperature=0.5).choices[0].message.content == "a"
        with refused(openai.BadRequestError, "tools", match="over 2097152 bytes"):
            ask(client, "a", tools=tools * 3)
    assert worker.notes("tools") == [{"tools": tools, "temperature": 0.5}]


@pytest.mark.parametrize(
    "field",
    [
        {"n": 3},
        {"logprobs": True},
        {"top_logprobs": 2},
        {"modalities": ["audio"]},
        {"messages": []},
        {"messages": ["a"]},
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(client, field):
    with refused(openai.BadRequestError, *field):
        ask(client, "a", **field)


def test_the_usual_values_of_those_fields_pass(client):
    assert ask(client, "a", n=1, logprobs=False, top_logprobs=None, stream=False).choices[0].message.content == "a"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.both_indexes
def test_a_failure_before_the_first_chunk_has_its_status_and_runs_once(server, client, stream):
    for step, kind, param, words in (
        (["refuse"], openai.BadRequestError, "messages", "too rude"),
        (["raise"], openai.InternalServerError, "messages", "broken"),
        (["end", 5], openai.InternalServerError, None, "must give a text"),
        (["end", {"answer": "a"}], openai.InternalServerError, None, "none of the protocol's fields"),
        (5, openai.InternalServerError, None, "chunks that are texts"),
    ):
        with refused(kind, param, match=words):
            ask(client, step, name=(name := unique()), stream=stream)
        assert len(notes(server, "talk", name)) == 1


@pytest.mark.parametrize(
    ("fault", "later", "expected"),
    [
        ("exit", ["One ", "two"], ("One two", "stop")),
        ("exit", ["On", "e tw", "o"], ("One two", "stop")),
        ("exit", ["Only"], ("One ", "stream_diverged")),
        ("exit", ["On"], ("One ", "stream_diverged")),
        ("raise", [], ("One ", "predictor_error")),
    ],
)
@pytest.mark.both_indexes
def test_after_a_fault_a_stream_goes_on_with_the_same_text_or_ends_with_an_error(
    server, client, fault, later, expected
):
    first = "One ", ["hold", hold := unique()], [fault]
    stream = ask(client, *(["first", step] for step in first), *(["later", step] for step in later), stream=True)
    chunks = [next(stream)]
    server.release(f"talk/{hold}")
    try:
        chunks.extend(stream)
        ending = chunks[-1].choices[0].finish_reason
    except openai.APIError as error:
        ending = error.code
    assert (text_of(chunks), ending) == expected


@pytest.mark.both_indexes
def test_a_whole_answer_is_the_last_run_alone(client):
    steps = ["first", "Lost"], ["first", ["exit"]], "Kept", ["end", {"usage": USAGE}]
    assert ask(client, *steps).choices[0].message.content == "Kept"


@pytest.mark.both_indexes
def test_a_caller_who_hangs_up_frees_the_model(server, client):
    with ask(client, ["forever"], stream=True) as stream:
        id = next(stream).id.removeprefix("chatcmpl-")
    assert ask(client, "next").choices[0].message.content == "next"
    assert server.http.get(f"/pipelines/talk/jobs/{id}").json()["status"] == "cancelled"


def test_a_stream_that_the_server_cuts_off_says_so(serve):
    server = serve(CHAT, config={"task": "chat", "drain": 0})
    with client_of(server) as client, ask(client, ["forever"], stream=True) as stream:
        next(stream)
        server.process.terminate()
        with pytest.raises(openai.APIError, match="cut off"):
            list(stream)
    until(lambda: server.process.poll() is not None)
