import base64
import gzip
import io
import random
import shutil

import msgspec
import pytest
from PIL import Image

from tests.http.harness import connect, head, listed, refusal, unique
from tests.served import run_command, until, write_folder

FIRST = """
import probe
from pathlib import Path
from PIL import Image

def one(value, params):
    if not isinstance(value, Path):
        return eval(value)
    content = value.read_bytes()
    if params.get("pass"):
        return {"kept": [value]}
    if content == b"noise":
        raise OSError(f"cannot decode '{value}'")
    value.write_bytes(b"spoilt")
    value.unlink()
    if content == b"bad":
        raise ValueError("a corrupt file")
    return [value.name, content.hex()]

def written(name, content):
    Path(name).write_text(content)
    return Path(name)

def hollow(name, size):
    with open(name, "wb") as file:
        file.truncate(size)
    return Path(name)

def predictor(inputs, params):
    return list(map(one, inputs, params))
"""
SECOND = (
    "def predictor(inputs):\n    return [eval(v) if isinstance(v, str) else v for v in inputs]\n"
    + FIRST.split("def predictor")[0]
)
CONTENT = random.Random(0).randbytes(200_001)
NAMES = {
    "a.png": "a.png",
    "фото 1.JPG": "фото 1.JPG",
    "../../up.txt": "up.txt",
    "/etc/passwd": "passwd",
    "C:\\Users\\me\\b.txt": "b.txt",
    "..": "file",
    "x" * 300 + ".wav": "x" * 196 + ".wav",
    "a;b=c.txt": "a;b=c.txt",
}


@pytest.fixture(scope="module")
def server(serve_for_module):
    config = {"limits": {"inputs": 20, "body": "2MB"}, "stages": {"default": {"batch_size": 8}}}
    return serve_for_module(FIRST, SECOND, config=config)


def upload(server, *files, path="/predict", headers=None, **fields):
    return server.http.post(path, files=[("inputs", file) for file in files], data=fields, headers=headers)


def spool(server):
    return set(server.spool())


def form(*parts):
    body = b"".join(b"--B\r\nContent-Disposition: form-data; %b\r\n\r\n%b\r\n" % part for part in parts)
    return {"content": body + b"--B--\r\n", "headers": {"Content-Type": "multipart/form-data; boundary=B"}}


@pytest.mark.both_indexes
@pytest.mark.parametrize("how", ["form", "json", "msgpack"])
def test_files_arrive_in_order_under_safe_names_and_the_job_has_the_names_as_sent(server, how):
    files = {name: CONTENT[: n * 20_001] for n, name in enumerate(NAMES)}
    if how == "form":
        reply = upload(server, *files.items())
    else:
        headers = {"Content-Type": f"application/{how}", "Accept": "application/json"}
        reply = server.http.post("/predict", content=getattr(msgspec, how).encode({"files": files}), headers=headers)
    assert reply.json()["outputs"] == [[NAMES[name], content.hex()] for name, content in files.items()]
    assert reply.json()["names"] == list(NAMES)


def test_equal_empty_and_oddly_spelt_names_and_text_among_the_files(server):
    dispositions = [b'filename="a"', b'filename="a"', b'filename=""', b'filename="caf\xe9"', b'filename="a\0b"']
    dispositions.append(b"filename=\"plain\"; filename*=UTF-8''%E2%82%AC.txt")
    parts = [(b'name="inputs"; ' + disposition, b"%d" % n) for n, disposition in enumerate(dispositions)]
    job = server.http.post("/predict", **form(*parts, (b'name="inputs[]"', b"6 * 7"))).json()
    assert job["names"] == ["a", "a", "", "café", "a\0b", "€.txt", None]
    names = ["a", "a", "file", "café", "a_b", "€.txt"]
    assert job["outputs"] == [[name, f"3{n}"] for n, name in enumerate(names)] + [42]


def test_a_compressed_form_works(server):
    request = form((b'name="inputs"; filename="a"', CONTENT))
    headers = request["headers"] | {"Content-Encoding": "gzip"}
    reply = server.http.post("/predict", content=gzip.compress(request["content"]), headers=headers)
    assert reply.json()["outputs"] == [["a", CONTENT.hex()]]


@pytest.mark.both_indexes
def test_a_bad_file_fails_alone_and_the_others_run_again_from_their_originals(server):
    job = upload(server, ("a", b"\x01"), ("b", b"bad"), ("c", b"\x02")).json()
    assert job["outputs"] == [["a", "01"], None, ["c", "02"]]


@pytest.mark.both_indexes
@pytest.mark.parametrize(
    ("request_", "status", "words"),
    [
        (form((b'name="file"; filename="a"', b"x")), 422, "-F inputs=@FILE"),
        (form((b'name="files"; filename="a"', b"x")), 422, "-F inputs=@FILE"),
        (form((b'name="priority"', b"1")), 422, "no part named `inputs`"),
        (form((b'name="inputs"; filename="a"', b"x"), (b'name="params"', b"{a: 1}")), 422, "must hold JSON"),
        (form((b'name="inputs"; filename="a"', b"x"), (b'name="function"', b"none")), 422, "predictor_none"),
        (form((b'name="inputs"; filename="a"', b"x"), (b'name="webhook"', b"http://a.invalid")), 422, "webhook_hosts"),
        (form(*[(b'name="inputs"; filename="a"', b"x")] * 21), 413, "limits.inputs"),
        (form((b'name="inputs"', b"\xff")), 422, "must be UTF-8"),
        (form((b'filename="a"', b"x")), 400, "has no name"),
        (form() | {"content": form((b'name="inputs"; filename="a"', CONTENT))["content"][:-20]}, 400, "closing"),
        (form((b'name="inputs"', b"x"), (b'name="top"', b"3")), 422, "go in `params`"),
        ({"content": b"\x89PNG\r\n"}, 415, "-F inputs=@FILE"),
        (form() | {"content": b"--other\r\n"}, 400, "boundary"),
        ({"content": b"x", "headers": {"Content-Type": "multipart/form-data"}}, 400, "no `boundary`"),
        ({"json": {"files": {"a": "AAAA", "b": "not base64!"}}}, 422, "`b` is not base64"),
        ({"json": {"files": {"a": "AAAA", "b": 3}}}, 422, "must map each name"),
        ({"json": {"files": ["AAAA"]}}, 422, "must map each name"),
        ({"json": {"files": {"a": "AAAA"}, "inputs": [1]}}, 422, "both `inputs` and `files`"),
    ],
)
def test_a_refusal_names_the_cause_and_leaves_no_file(server, request_, status, words):
    before = spool(server)
    assert words in refusal(server.http.post("/jobs", **request_), status)
    assert spool(server) <= before


@pytest.mark.both_indexes
def test_an_upload_is_no_job_until_it_is_whole_and_one_that_is_given_up_leaves_nothing(server):
    before, jobs, body = spool(server), listed(server), form((b'name="inputs"; filename="a"', CONTENT))["content"]
    opening = head("POST /jobs", "Content-Type: multipart/form-data; boundary=B", f"Content-Length: {len(body)}")
    with connect(server, opening + body[:100_000]):
        until(lambda: spool(server) - before, "the draft")
        assert listed(server) == jobs
    until(lambda: spool(server) <= before, "the draft to go")


@pytest.mark.both_indexes
def test_the_same_files_under_one_key_are_one_job_however_they_are_sent(server):
    headers = {"Idempotency-Key": unique()}
    first = upload(server, ("a", CONTENT), headers=headers).json()
    before = spool(server)
    again = server.http.post("/jobs", json={"files": {"a": base64.b64encode(CONTENT).decode()}}, headers=headers)
    assert again.json()["id"] == first["id"]
    refusal(upload(server, ("a", CONTENT[1:]), headers=headers), 422)
    assert spool(server) <= before


@pytest.mark.both_indexes
def test_a_returned_file_is_served_with_its_type_and_ranges_and_goes_with_its_job(server):
    before = spool(server)
    job = upload(server, ("é 1.wav", CONTENT), params='{"pass": true}', priority="").json()
    [file] = job["outputs"][0]["kept"]
    assert (file["content_type"], file["size"]) == ("audio/x-wav", len(CONTENT))
    whole = server.http.get(file["url"])
    assert (whole.content, whole.headers["content-type"]) == (CONTENT, "audio/x-wav")
    part = server.http.get(file["url"], headers={"Range": "bytes=10-19"})
    assert (part.status_code, part.content) == (206, CONTENT[10:20])
    beyond = server.http.get(file["url"], headers={"Range": f"bytes={len(CONTENT)}-"})
    assert f"{len(CONTENT)} bytes" in refusal(beyond, 416)
    assert beyond.headers["content-range"] == f"bytes */{len(CONTENT)}"
    assert "Range" in refusal(server.http.get(file["url"], headers={"Range": "bytes=9-1"}), 400)
    refusal(server.http.get(file["url"].replace(job["id"], server.submit([]))), 404)
    server.http.delete(f"/jobs/{job['id']}")
    refusal(server.http.get(file["url"]), 404)
    until(lambda: spool(server) <= before)


@pytest.mark.parametrize("name", ["page.html", "picture.svg", "no-type"])
def test_no_file_is_a_page_of_our_origin(server, name):
    id = server.predict([f"written({name!r}, '<script></script>')"])["id"]
    headers = server.http.get(f"/jobs/{id}/outputs/0").headers
    assert headers["content-disposition"].startswith("attachment")
    assert headers["content-security-policy"].startswith("sandbox")
    assert headers["x-content-type-options"] == "nosniff"


def test_a_file_is_copied_before_the_predictor_can_write_it_again(server):
    jobs = [server.predict([f"written('same.txt', '{n}')"]) for n in range(3)]
    assert [server.http.get(job["outputs"][0]["url"]).text for job in jobs] == ["0", "1", "2"]


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "L", "CMYK"])
def test_a_picture_becomes_a_png(server, mode):
    job = server.predict([f"Image.new({mode!r}, (3, 2))"])
    reply = server.http.get(f"/jobs/{job['id']}/outputs/0")
    assert (reply.headers["content-type"], Image.open(io.BytesIO(reply.content)).size) == ("image/png", (3, 2))
    assert job["outputs"][0]["size"] == len(reply.content)


def test_a_picture_of_numbers_keeps_them(server):
    job = server.predict(["Image.new('F', (1, 1), 0.25)"])
    assert Image.open(io.BytesIO(server.http.get(job["outputs"][0]["url"]).content)).getpixel((0, 0)) == 0.25


def test_a_picture_whose_file_was_closed_says_so(server):
    source = "[Image.new('L', (1, 1)).save('a.png'), (p := Image.open('a.png')).__exit__(), p][-1]"
    assert "the image's file is closed" in server.predict([source])["errors"][0]["message"]


def test_one_path_written_for_several_inputs_gives_each_its_own_content(serve):
    server = serve(FIRST, config={"stages": {"default": {"batch_size": 4}}})
    job = server.predict([f"written('same.txt', '{n}')" for n in range(4)])
    assert [server.http.get(file["url"]).text for file in job["outputs"]] == ["0", "1", "2", "3"]
    server.wait_for_log("'same.txt' for several inputs; give each its own path")


@pytest.mark.both_indexes
def test_one_output_by_itself(server):
    job = server.predict(["None", "{'a': (1,)}", "1 / 0", "Path('missing')", "['x' * 100_000]"])
    none, plain, failed, missing, large, beyond = (server.http.get(f"/jobs/{job['id']}/outputs/{n}") for n in range(6))
    assert (none.status_code, plain.json(), large.json()) == (204, {"a": [1]}, ["x" * 100_000])
    assert "ZeroDivisionError" in refusal(failed, 409)
    assert "there is no file 'missing'" in refusal(missing, 409)
    refusal(beyond, 404)
    gate = unique()
    url = f"/jobs/{server.submit([f'probe.hold({gate!r})'])}/outputs/0"
    assert "has not ended" in refusal(server.http.get(url), 409)
    server.release(gate)
    assert server.http.get(url, params={"wait": 50}).status_code == 204


@pytest.mark.both_indexes
def test_a_file_is_served_by_itself_whatever_else_its_batch_made(server):
    job = server.predict([repr("written('ж' * 100, 'text')"), repr("'x' * 1_100_000")])
    assert server.http.get(f"/jobs/{job['id']}/outputs/0").text == "text"


@pytest.mark.both_indexes
@pytest.mark.slow
def test_a_file_with_no_room_holds_up_only_its_own_input_and_its_tries_keep_no_files(server):
    before, too_large = spool(server), 2 * shutil.disk_usage(server.folder).free
    huge = f"[written('first', 'a'), hollow('huge', {too_large})]"
    id = server.submit(["{'file': written('good', 'b')}", huge, "[written('last', 'c')]"])
    try:
        until(lambda: server.job(id)["progress"]["done"] == 2, "the other inputs", seconds=10)
    finally:
        job = server.http.post(f"/jobs/{id}/cancel").json()
        server.predict(["0"])
        (server.folder / "huge").unlink()
    assert [error["index"] for error in job["errors"]] == [1]
    assert server.http.get(job["outputs"][0]["file"]["url"]).text == "b"
    until(lambda: len(spool(server) - before) == 4, "one copy of two files for each stage", seconds=10)


def test_a_call_that_fails_gives_back_the_copies_that_it_was_lent(server):
    own = b"__import__('pipeline').index.process_locks.ProcessLock(Path()).name"
    copies = (b'name="inputs"', b"len(list(Path('.pipeline/scratch', %b).iterdir()))" % own)
    bad = b'name="inputs"; filename="a"', b"bad"
    assert server.http.post("/predict", **form(bad, copies)).json()["outputs"] == [None, 0]


@pytest.mark.both_indexes
@pytest.mark.slow
def test_files_survive_a_kill_keep_the_prefix_and_are_swept(serve):
    holding = "import probe\ndef predictor(inputs):\n    probe.hold('gate')\n    return inputs"
    server = serve(FIRST, holding, config={"root_path": "/ml/a", "keep_results": 3})
    id = upload(server, ("a.txt", b"kept"), path="/jobs", params='{"pass": true}').json()["id"]
    server.wait_until_held("gate")
    server.kill()
    server.release("gate")
    server = serve(ready=False)
    url = server.result(id)["outputs"][0]["kept"][0]["url"]
    assert url.startswith(f"/ml/a/jobs/{id}/")
    assert server.http.get(url.removeprefix("/ml/a")).text == "kept"
    until(lambda: not spool(server) and not list(server.folder.glob(".pipeline/scratch/*")), "the files to go")


@pytest.mark.slow
def test_the_example_can_be_a_file(tmp_path):
    folder = write_folder(tmp_path, "def predictor(inputs):\n    return inputs", FIRST)
    (folder / "sample.bin").write_bytes(b"\x07")
    (folder / "example.py").write_text("from pathlib import Path\nexample = [Path('sample.bin')]")
    assert "predictor_2: ok, returned ['sample.bin', '07']" in run_command("check", folder).stdout
    assert (folder / "sample.bin").read_bytes() == b"\x07"


def test_an_error_names_a_file_but_not_where_the_server_keeps_it(server):
    job = server.http.post("/predict", files=[("inputs", ("bad.wav", b"noise"))]).json()
    assert job["errors"][0]["message"] == "OSError: cannot decode 'bad.wav'"
