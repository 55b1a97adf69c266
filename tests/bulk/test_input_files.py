"""Files as people save them."""

import csv
import gzip
import io
import json
import os
import random

import pytest

from pipeline.bulk.input_source import InputSource
from pipeline.bulk.rows import BadFile, ReadOptions

TEXTS = ["Café, open", 'a "b"; c', "007", "two\nlines"]
TABLE = 'id,Review Text\n1,"Café, open"\n2,"a ""b""; c"\n3,007\n4,"two\nlines"\n'
SEMICOLONS = 'id;Review Text\n1,5;Café, open\n2,5;"a ""b""; c"\n3,5;007\n4,5;"two\nlines"\n'
LINES = "".join(json.dumps({"id": 1, "Review Text": text}, ensure_ascii=False) + "\n" for text in TEXTS)
LIST = json.dumps([{"id": 1, "Review Text": text} for text in TEXTS], indent=2, ensure_ascii=False)


@pytest.fixture
def read(tmp_path):
    def read(name, content, *columns, **choices):
        """A bad row is its problem, after an exclamation mark."""
        (path := tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        rows = InputSource(path, ReadOptions(columns=columns, **choices), ()).rows()
        return [f"!{row.problem}" if row.problem else row.input for row in rows]

    return read


TABLES = {
    "plain": TABLE,
    "semicolons": SEMICOLONS,
    "tabs": TABLE.replace("id,", "id\t").replace(',"', '\t"').replace(",007", "\t007"),
    "Excel's hint": f"sep=;\n{SEMICOLONS}",
    "CRLF": TABLE.replace("\n", "\r\n"),
    "CR": TABLE.replace("\n", "\r"),
    "no last newline": TABLE.rstrip(),
    "blank rows": "\n,\n" + TABLE.replace("\n1", "\n\n1").replace("\n3", '\n , \n""\n3') + ",\n\n\x1a",
    "title": f"Reviews of March\n\n{TABLE}",
    "padded title": f"Reviews of March,\n{TABLE}",
    "title with a comma": f"Reviews, March\n;\n{SEMICOLONS}",
    "title like the column": f"Review text\n\n{TABLE}",
    "comments": f"# Exported: 2030-01-01\n# By: a script\n{TABLE}",
    "margins": ",,,\n"
    + "".join(f",{row},\n" for row in TABLE.replace("two\n", "two\0").splitlines()).replace("\0", "\n"),
    "spaces after commas": TABLE.replace("id,", "id, ").replace(',"', ', "').replace(",007", ", 007"),
    "joined exports": TABLE.replace("\n3", "\n\ufeffid,Review Text\n3"),
    "fenced": f"```csv\n{TABLE}```\n",
    "gzip": gzip.compress(TABLE.encode()),
} | {name: TABLE.encode(name) for name in ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]}


@pytest.mark.parametrize("form", TABLES)
def test_a_table_gives_the_same_cells_however_it_was_saved(read, form):
    assert read("a.csv", TABLES[form], "review_text") == TEXTS
    assert read("A.CSV", TABLES[form], "2" if form != "margins" else "3") == TEXTS
    whole = read("a.csv", TABLES[form])
    assert [row["Review Text"] for row in whole] == TEXTS
    assert list(whole[0]) == ["id", "Review Text"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", LINES),
        ("a.jsonl", f"// exported\n\n{LINES}\n".replace("\n", "\r\n").encode("utf-16")),
        ("a.jsonl", LIST),
        ("a.json", LINES),
        ("a.json", LIST.encode("cp1252")),
        ("a.json", f"```json\n// exported\n{LIST[:-2]},\n]\n```"),
        ("a.json", f'{{"meta": {{"a": [1]}}, "data": {LIST}, "n": 4}}'),
        ("a.json", f'{{"tags": [], "inputs": {LIST}}}'),
        ("a.json", json.dumps({"ids": [1], "Review Text": TEXTS})),
        ("a.json", "\n".join(json.dumps(row, indent=1) for row in json.loads(LIST))),
        ("a.txt", LINES),
        ("a.txt", TABLES["tabs"].encode("utf-16")),
    ],
)
def test_other_formats_give_the_same_values(read, name, content):
    assert read(name, content, " REVIEW text") == TEXTS


@pytest.mark.parametrize(
    ("name", "content", "choices", "inputs"),
    [
        ("a.txt", " a, b\r\n\n \t\n12\u2028x\0", {}, [" a, b", "12\u2028x\0"]),
        ("a.csv", 'text\na, b\n"c, d"\n"Hi" he said\ne\n', {}, ["a, b", "c, d", '"Hi" he said', "e"]),
        ("a.csv", "text\na, b\nc, d\n", {"columns": ("text",)}, ["a, b", "c, d"]),
        ("a.csv", 'The report\n""\ntext\na b\n', {}, ["a b"]),
        ("a.csv", "text\n\na b\n", {}, ["a b"]),
        ("a.csv", ",text\n0,a\n1,b\n", {}, [{"1": "0", "text": "a"}, {"1": "1", "text": "b"}]),
        ("a.csv", "a,b,c\n1,2\n3,4\n5,6,7,,\n", {"columns": ("c",)}, ["", "", "7"]),
        ("a.csv", "a,b,c\n1,2,3\n", {"columns": ("C", "a")}, [{"C": "3", "a": "1"}]),
        ("a.csv", "1,a\n2,b\n", {"header_line": 0}, [["1", "a"], ["2", "b"]]),
        ("a.csv", "x,y\n2030,2031\n1,2\n", {"header_line": 2, "columns": ("2031",)}, ["2"]),
        ("a.csv", "a,b;c\n1,2;3\n", {"delimiter": ";", "columns": ("c",)}, ["3"]),
        ("a.csv", "text,Text\na,b\n", {"columns": ("Text",)}, ["b"]),
        ("a.tsv", 'id\ttext\n1\t"Hi" you\n2\t"open\n3\tc\n', {"columns": ("text",)}, ['"Hi" you', '"open', "c"]),
        ("a.dat", "текст\n".encode("cp1251"), {"format": "lines", "encoding": "cp1251"}, ["текст"]),
        ("a.jsonl", '[1, 2]\nnull\n"a"\n', {}, [[1, 2], None, "a"]),
        ("a.jsonl", '{"tokens": [1, 2]}\n', {}, [{"tokens": [1, 2]}]),
        ("a.json", "[[1, 2], null, 12345678901234567890123]", {}, [[1, 2], None, 12345678901234567890123]),
        ("a.tsv", 'a\tb\n1\t"x\n2\ty"\n', {"columns": ("b",), "quotes": False}, ['"x', 'y"']),
        ("a.tsv", 'a\tb\n1\t"x\n2\ty"\n', {"columns": ("b",), "quotes": True}, ["x\n2\ty"]),
        ("a.csv", "id,text\n", {"columns": ("text",)}, []),
        ("a.csv", "", {}, []),
        ("a.json", '{"texts": []}', {"columns": ("texts",)}, []),
        ("a.json", "", {}, []),
    ],
)
def test_shapes_of_input(read, name, content, choices, inputs):
    others = {key: value for key, value in choices.items() if key != "columns"}

    assert read(name, content, *choices.get("columns", ()), **others) == inputs


@pytest.mark.parametrize("shape", ["{}\n{}\n{}\n{}", "[{},\n{},\n{},\n{}]"], ids=["lines", "list"])
def test_a_number_past_the_range_of_floats_does_not_become_infinity(read, shape):
    rows = read("a.json", shape.format('{"n": [-1e400]}', "9" * 400 + ".5", '["1e400", null, 1e308]', "Infinity"))

    problems = [f"!line {line} has a number that is too large for a float; put it in quotes" for line in (1, 2)]
    assert rows == [*problems, ["1e400", None, 1e308], float("inf")]


def test_a_bad_row_costs_only_itself(read):
    table = 'id,text\n1,é\n2,a,b\n3,"open\n4,é\nThe end\n5,"x"\n'.encode() + b"6,caf\xe9\n"
    lines = '{"text": 1}\n{"text": 2\n{"other": 3}\n{"text": "\\ud800"}\n' + "[" * 100_000 + '\n{"text": 6}'

    assert [row[:24] for row in read("a.csv", table, "text")] == [
        "é",
        "!line 3 has 3 cells, but",
        "!line 4 has a quote that",
        "é",
        "!line 6 has 1 cell, but ",
        "x",
        "!line 8 is not UTF-8 tex",
    ]
    assert [str(row)[:24] for row in read("a.jsonl", lines, "text")] == [
        "1",
        "!line 2 is not valid JSO",
        "!line 3 has no field 'te",
        "!line 4 has a lone surro",
        "!line 5 is not valid JSO",
        "6",
    ]


@pytest.mark.parametrize(
    ("name", "content", "columns", "message"),
    [
        ("a.csv", "a,b;c\n1,2;3\n", [], "commas or by semicolons; name the --delimiter"),
        ("a.csv", "1,a\n2,b\n", [], "line 1 .* has numbers.*--no-header"),
        ("a.csv", "It was a fine film.\nIt was not.\n", [], "line 1 .* sentences.*--no-header"),
        ("a.csv", "text\na, b\nc, d\n", [], "could be line 1, 'text', or line 2.*--header-line"),
        ("a.csv", "id,,text\n1,x,a\nb,y,b\n", [], "--header-line"),
        ("a.tsv", 'a\tb\n1\t"x\n2\ty"\n', [], "lines 2 to 3 .* give --quotes or --no-quotes"),
        ("a.csv", "a,a\nx,y\n", [], "more than one column named 'a'.*--column"),
        ("a.csv", "Text,text \nx,y\n", ["TEXT"], "columns 1 and 2 .* give --column the number"),
        ("a.csv", TABLE, ["reveiw text"], "no column 'reveiw text'.* Did you mean 'Review Text'"),
        ("a.csv", "текст для примера".encode("cp1251"), [], "Name its --encoding"),
        ("a.csv", "text\nこんにちは\n".encode("shift_jis"), [], "Name its --encoding"),
        ("a.csv", "text\né\n".encode() + "é\nà\n".encode("cp1252"), [], "Name its --encoding"),
        ("a.csv", TABLE.encode("utf-16")[:-1], [], "cut short"),
        ("a.csv.gz", gzip.compress(TABLE.encode(), mtime=0)[:-9], [], "cut short"),
        ("a.csv", b"PK\x03\x04...", [], "a workbook"),
        ("a.txt", random.Random(0).randbytes(5000), [], "put them in a folder"),
        ("a.dat", "a\n", [], "give --format"),
        ("a.jsonl", LINES, ["txt"], "no field 'txt' for --column: its first rows have 'id', 'Review Text'"),
        ("a.json", '["a"]', ["text"], "are no objects"),
        ("a.json", '{"a": [1], "b": [2]}', [], "several lists, 'a', 'b'; name one with --column"),
        ("a.json", "[\n1,\n{'a': 2}]", [], "at line 3: expecting property name"),
        ("a.json", LIST[:-2], [], "found the end of the file"),
    ],
)
def test_what_is_ambiguous_or_wrong_is_named_with_its_flag(read, name, content, columns, message):
    with pytest.raises(BadFile, match=message):
        read(name, content, *columns)


@pytest.mark.parametrize("name", ["a.csv", "a.tsv", "a.txt", "a.json", "a.jsonl"])
@pytest.mark.parametrize(
    "content", [b"", b"\n \r\n", b"\xef\xbb\xbf", b"\xff\xfe", gzip.compress(b"", mtime=0), b"```\n```\n", b"[]"]
)
def test_a_name_that_an_empty_file_lacks_is_named(read, name, content):
    content = b",,\n" if content == b"[]" and "json" not in name else content
    with pytest.raises(BadFile, match=r"has no (column|field) 'text' for --column"):
        read(name, content, "text")
    with pytest.raises(BadFile, match=r"has no (column|field) 'id' for --keep"):
        read(name, content, keep=("id",))
    if "json" not in name and content != b",,\n":
        with pytest.raises(BadFile, match="has no column '1' for --column"):
            read(name, content, "1", header_line=0)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize(
    ("name", "head", "row", "columns"),
    [
        ("a.txt", "", "{}\n", []),
        ("a.jsonl", "", '{{"text": "{}"}}\n', ["text"]),
        ("a.csv", "id,text\n", '1,"{}"\n', ["text"]),
        ("a.tsv", "id\ttext\n", "1\t{}\n", ["text"]),
        ("a.csv", "text\n", "{}\n", []),
    ],
)
def test_a_line_over_the_limit_costs_only_itself(read, pack, name, head, row, columns):
    content = head + "".join(map(row.format, ["a", "é" * 501, "b" * 980, "c", "d" * 1001])).rstrip()

    first, long, large, small, last = read(name, pack(content.encode()), *columns, max_row=1000)

    assert [first, large, small] == ["a", "b" * 980, "c"]
    assert long.startswith(f"!line {2 + bool(head)} is longer than 1,000 bytes")
    assert last.startswith(f"!line {5 + bool(head)} is longer")


@pytest.mark.parametrize("piece", ["x", '\\"]}', [1, {"a": "]\\"}]])
def test_a_json_value_is_measured_before_it_is_read(read, piece):
    count = 3000 // len(json.dumps(piece))
    values = [piece * count, 1, {"a": piece * count}, piece * (count - 1)]

    assert read("a.json", json.dumps(values), max_row=8000) == values
    with pytest.raises(BadFile, match=r"value at line 2 .* longer than 8,000 bytes; raise --max-row"):
        read("a.json", f"[1,\n{json.dumps(piece * count * 9)}]", max_row=8000)


def test_a_header_over_the_limit_is_refused(read):
    with pytest.raises(BadFile, match="would be its header, is longer than 1,000 bytes"):
        read("a.csv", "x" * 1001, max_row=1000)


def test_json_is_read_across_blocks_of_any_size(read, monkeypatch):
    values = [123456.789e-5, True, None, 'é"\\😀', {"a": [1, {"b": "x" * 50}]}, -(10**30), [], "]"]
    for size in range(1, 40):
        monkeypatch.setattr("pipeline.bulk.json_scanner._BLOCK", size)
        assert read("a.json", f"// a comment of some length\n{json.dumps(values)}") == values


@pytest.mark.parametrize("seed", range(3))
def test_any_table_that_a_program_writes_is_read_right_by_its_column(read, seed):
    chance = random.Random(seed)
    pieces = ["a", "word", "é", ",", ";", "\t", "|", '"', " ", ", ", "\n", "1,5", "'"]
    for _ in range(100):
        names = chance.sample(["id", "price, net", "Notes", "x;y"], chance.randrange(4))
        names.insert(at := chance.randint(0, len(names)), "Text")
        rows = [["".join(chance.choices(pieces, k=chance.randrange(5))) for _ in names] for _ in range(6)]
        quoting, delimiter = chance.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL]), chance.choice(",;\t")
        title = chance.choice([[], [["A title"]], [["A title, with a comma"], []]])
        csv.writer(text := io.StringIO(), delimiter=delimiter, quoting=quoting).writerows([*title, names, *rows])

        cells = read("a.csv", text.getvalue().encode(chance.choice(["utf-8", "utf-16"])), "text", quotes=True)

        assert cells == [row[at] for row in rows if "".join(row).strip()], text.getvalue()


def test_a_folder_gives_its_files_in_natural_order(tmp_path):
    for name in ["p10.jpg", "p2.JPG", "sub/a.txt", ".DS_Store", ".git/x", "Thumbs.db", "out.jsonl"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    os.symlink(tmp_path, tmp_path / "sub" / "loop")
    os.symlink("nowhere", tmp_path / "z")

    def names(**choices):
        rows = InputSource(tmp_path, ReadOptions(**choices), [tmp_path / "out.jsonl"]).rows()
        return [row.input + "!" * bool(row.problem) for row in rows]

    assert names() == ["p2.JPG", "p10.jpg", "sub/a.txt", "z!"]
    assert names(glob="*.jpg") == ["p2.JPG", "p10.jpg"]
    with pytest.raises(BadFile, match="is a folder, so it takes no --column"):
        names(columns=("a",))
