"""Files in a body that is cut anywhere."""

import asyncio
import base64
import json
import random
import time

import pytest

from tests.jobs.body.harness import Caller, Problem, cut, reader_in
from tests.spool_files import files_in

CONTENT = random.Random(1).randbytes(301)
TEXT = base64.b64encode(CONTENT).decode()
FORM = {b"content-type": b"multipart/form-data; boundary=B"}
FORM_BODY = (
    b'--B\r\nContent-Disposition: form-data; name="params"\r\n\r\n{"n": 1}\r\n'
    b'--B\r\nContent-Type: a/b\r\ncontent-disposition: form-data; name=inputs; filename="a"\r\n\r\n%b\r\n--B--\r\n'
) % CONTENT


def read(folder, body, step, headers=None):
    files = files_in(folder)
    submission = asyncio.run(reader_in(folder, files=files).read(headers or {}, Caller(cut(body, step)).receive))
    found = [
        (given.name, files.path(given.file.key).read_bytes()) for given in submission.inputs if hasattr(given, "file")
    ]
    files.discard(given.file.key for given in submission.inputs if hasattr(given, "file"))
    return found, submission


@pytest.mark.parametrize("step", [1, 7, 10_000])
@pytest.mark.parametrize(
    "text",
    [
        TEXT,
        TEXT.rstrip("="),
        TEXT.replace("/", "\\/").replace("+", "\\u002B").replace("=", "\\u003d"),
        base64.urlsafe_b64encode(CONTENT).decode(),
        base64.encodebytes(CONTENT).decode().replace("\n", "\\r\\n"),
        f"data:image/png;base64,{TEXT}",
    ],
    ids=["plain", "unpadded", "escaped", "url-safe", "wrapped", "data url"],
)
def test_base64_as_programs_write_it(tmp_path, step, text):
    files = f'{{ "a\\"b" : "{text}", "a\\"b": "" }}'
    body = f'{{"params": {{"files": {{"no": "AAAA"}}}},\r\n "Files" : {files}, "priority": 2}}'
    for encoding in ("utf-8", "utf-16"):
        found, submission = read(tmp_path, body.encode(encoding), step)
        assert found == [('a"b', CONTENT), ('a"b', b"")]
        assert (submission.priority, json.loads(submission.params[1:])) == (2, {"files": {"no": "AAAA"}})


@pytest.mark.parametrize("step", [1, 10_000])
def test_files_inside_an_input_are_just_data(tmp_path, step):
    inputs = [{"files": {"a": "AAAA"}}, '"files": {"a": "AAAA"}']
    found, submission = read(tmp_path, json.dumps({"inputs": inputs, "files": None}).encode(), step)
    assert (found, [json.loads(bytes(raw)) for raw in submission.inputs]) == ([], inputs)


@pytest.mark.parametrize("text", ["A", "AA=A", "AA==AAAA", "A!AA", "\\\\", "\\u12", "é"])
@pytest.mark.parametrize("step", [1, 10_000])
def test_what_is_not_base64_is_refused(tmp_path, text, step):
    with pytest.raises(Problem, match="not base64"):
        read(tmp_path, f'{{"files": {{"a": "{"A" * 400}{text}"}}}}'.encode(), step)


@pytest.mark.parametrize("step", [1, 7, 10_000])
def test_a_form(tmp_path, step):
    found, submission = read(tmp_path, FORM_BODY, step, FORM)
    assert (found, submission.params) == ([("a", CONTENT)], b'J{"n": 1}')


@pytest.mark.parametrize(
    ("body", "headers"),
    [(FORM_BODY, FORM), (json.dumps({"params": {}, "files": {"a": TEXT, "é": "AA=="}}).encode(), {})],
)
@pytest.mark.slow
def test_a_damaged_body_is_read_or_refused_and_leaves_nothing(tmp_path, body, headers):
    chance, refused = random.Random(2), 0
    for _ in range(400):
        damaged = bytearray(body)
        for _ in range(chance.randint(1, 3)):
            at = chance.choice(
                [chance.randrange(len(damaged)), chance.randrange(170), len(damaged) - chance.randrange(20)]
            )
            damaged[at : at + chance.randrange(3)] = chance.choice(
                [b"", *(bytes([byte]) for byte in b'"\\{},:;=*\r\n-\xff')]
            )
        try:
            read(tmp_path, bytes(damaged), chance.choice([3, 10_000]), headers)
        except Problem:
            refused += 1
        assert list(tmp_path.iterdir()) == []
    assert 100 < refused < 400


def test_a_parts_header_takes_time_in_proportion_to_its_length(tmp_path):
    part = b'--B\r\nContent-Disposition: form-data; a="%b"; name="inputs"\r\n\r\nx\r\n' % (b";" * 4000)
    began = time.process_time()
    assert len(read(tmp_path, part * 300 + b"--B--\r\n", 65_536, FORM)[1].inputs) == 300
    assert time.process_time() - began < 0.5


@pytest.mark.parametrize(
    ("spelt", "name"),
    [
        (rb'filename="a \"b\"; c"', 'a "b"; c'),
        (b"FileName = a.png ; size=1", "a.png"),
        (b"filename*0=a; filename*1*=%20b", "a b"),
        (b"filename*=none''a", "a"),
    ],
)
def test_a_file_name_can_be_spelt_in_the_ways_of_mime(tmp_path, spelt, name):
    body = b"--B\r\nContent-Disposition: form-data; name=inputs; %b\r\n\r\nx\r\n--B--\r\n" % spelt
    assert read(tmp_path, body, 100, FORM)[0] == [(name, b"x")]
