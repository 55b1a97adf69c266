"""The reference pages name all of the surface, and nothing else.

`core/test_settings.py` does this for the keys of config.yaml, and `cli/test_server_commands.py` for exit statuses.
"""

import re
from pathlib import Path

import pytest

from pipeline.core.config import Config
from pipeline.http.routes import openapi
from tests import test_surface as surface

REPOSITORY = Path(__file__).parents[1]
DOCS = {path.name: path.read_text() for path in REPOSITORY.glob("docs/*.md")}
PAGES = {
    path: path.read_text()
    for pattern in ("README.md", "docs/*.md", "benchmarks/*.md", "examples/*/*.md")
    for path in REPOSITORY.glob(pattern)
}
FLAG = r"(?<![\w-])--[a-z][a-z-]*"


def section(page, heading):
    return re.search(rf"(?ms)^## {heading}\n(.*?)(?=^## |\Z)", DOCS[page])[1]


def quoted(text):
    return set(re.findall(r"`([^`\n]+)`", text))


def table(page, head):
    """The cells of each row of the table whose first column has that head."""
    rows = re.search(rf"(?m)^\| {head} \|.*\n.*\n((?:\|.*\n)+)", DOCS[page])[1]
    return [re.split(r"(?<= )\|(?= )", row.strip("|")) for row in rows.splitlines()]


def first_column(page, head):
    return {name for row in table(page, head) for name in quoted(row[0])}


@pytest.fixture(scope="module")
def flags():
    """Each command's long flags."""
    found = {}
    for line in surface.commands():
        if match := re.fullmatch(r"command (.*?) (-.*)", line):
            found[match[1]] |= set(re.findall(FLAG, match[2]))
        elif line.split()[-1] not in ("path", "folder", "id", "target"):
            found[line.removeprefix("command ")] = set()
    return {command: own for command, own in found.items() if command not in ("pipeline jobs", "pipeline workers")}


@pytest.fixture(scope="module")
def replies():
    return list(surface.replies())


@pytest.fixture(scope="module")
def series():
    """Each metric's labels, with the values that each can have."""
    found = {}
    for line in surface.series():
        _, kind, name, labels = line.split(" ", 3)
        own = found.setdefault(name.rpartition("_")[0] if kind == "histogram" else name, {})
        for label, value in re.findall(r"'(?!le')(\w+)': '(.*?)'", labels):
            own.setdefault(label, set()).update({value} - {"*"})
    return found


def test_commands_and_their_flags(flags):
    asking = section("commands.md", "Asking a running server")
    shared = set(re.findall(rf"(?m)^\| `({FLAG})", asking))
    listed = {}
    for row, command, rest in re.findall(r"(?m)^(\| `(pipeline(?: [a-z]+)*)([^`]*)`)", DOCS["commands.md"]):
        listed.setdefault(command, set()).update(re.findall(FLAG, rest), shared if row in asking else ())
    assert "every command\nbut `init`, `serve` and `stop` takes `--pipeline NAME`" in DOCS["commands.md"]
    for command in set(listed) - {"pipeline", "pipeline init", "pipeline serve", "pipeline stop"}:
        listed[command].add("--pipeline")
    listed["pipeline run"].update(re.findall(FLAG, DOCS["batch-files.md"]))
    assert listed == flags


def test_every_command_line_in_the_manual_has_a_command_and_only_its_flags(flags):
    lines = [
        (path.name, line)
        for path, text in PAGES.items()
        for line in re.findall(r"(?m)(?:^|`|\$ |\$\(|/bin/)(pipeline [a-z][^`|\n()#]*)", text)
        if not re.match(r"pipeline (to|is|has|that)\b", line)
    ]
    assert len(lines) > 50
    for page, line in lines:
        command = max((command for command in flags if f"{line} ".startswith(f"{command} ")), key=len)
        assert command != "pipeline" and set(re.findall(FLAG, line)) <= flags[command], page


def test_routes():
    def shape(route):
        return re.sub(r"\{[\w:]+\}", "{}", route.replace("//", "/"))

    listed = first_column("http.md", "Route") | first_column("openai.md", "Route")
    for row in table("from-fastdeploy.md", "Route"):
        listed |= {f"{row[0].split()[0].strip('`')} {path}" for path in re.findall(r"/\w+", row[0])}
    assert set(map(shape, listed)) == {shape(line.removeprefix("route ")) for line in surface.routes()}


def test_error_codes(replies):
    assert first_column("http.md", "Error `code`") == {line[5:] for line in replies if line.startswith("code ")}


def test_the_fields_of_a_request(replies):
    fields = {line.partition(".")[2] for line in replies if line.startswith("field JobRequest.")}
    assert first_column("http.md", "Field") == fields


def test_the_fields_of_the_replies(replies):
    fields = {line.partition(".")[2] for line in replies if line.startswith("field ")}
    assert fields - set(re.findall(r'(?<=[`"])\w+(?=[`"])', DOCS["http.md"])) == set()
    of_a_stage = {line.partition(".")[2] for line in replies if line.startswith("field StageReply.")}
    assert first_column("http.md", "Of a stage") == of_a_stage


def test_the_statuses_of_refusals():
    listed = {status for row in table("http.md", "Status") for status in re.findall(r"\d+", row[0])}
    operations = [operation for path in openapi.document(Config())["paths"].values() for operation in path.values()]
    described = {str(status) for operation in operations for status in operation["responses"]}
    assert {status for status in described if status >= "400"} - {"504", "default"} <= listed


def test_metrics_with_their_labels_and_values(series):
    listed = {name: row for row in table("operating.md", "Series") for name in quoted(row[0])}
    assert set(listed) == set(series)
    for name, (_, labels, meaning) in listed.items():
        assert quoted(labels) == set(series[name]), name
        assert quoted(meaning) == set().union(*series[name].values()), name


def test_every_metric_in_the_manual_and_the_examples_exists(series):
    texts = [*PAGES.values(), *(path.read_text() for path in REPOSITORY.glob("examples/deploy/*/*.yaml"))]
    named = {name for text in texts for name in re.findall(r"\bpipeline_[a-z_]+", text)}
    named.discard("pipeline_format")  # A table.
    assert {re.sub("_(bucket|count|sum)$", "", name) for name in named} == set(series)


def test_the_alerts_are_those_of_the_example():
    rules = (REPOSITORY / "examples/monitoring/alerts.yml").read_text()
    assert first_column("monitoring.md", "Alert") == set(re.findall(r"alert: (\w+)", rules))


def test_links_lead_to_headings():
    def anchors(path):
        headings = re.findall(r"(?m)^#+ (.*)", re.sub(r"(?s)```.*?```", "", path.read_text()))
        return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}

    links = [
        (path.parent / target if target else path, anchor)
        for path, text in PAGES.items()
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#([^)]+)\)", text)
    ]
    assert len(links) > 10
    broken = {f"{path.name}#{anchor}" for path, anchor in links if anchor not in anchors(path)}
    assert not broken
