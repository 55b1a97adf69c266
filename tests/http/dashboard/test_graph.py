"""The graph, as the page draws it and as the API and `pipeline status` give it."""

import random
import re
from itertools import combinations

import pytest
from playwright.sync_api import expect

from tests.served import ECHO, run_command, until, write_folder

pytestmark = pytest.mark.slow

ROUTES = """
from pipeline import To
def predictor(inputs):
    return [To("predictor_3", value) if value == "one way" else value for value in inputs]
"""
HOLDS = """
import probe, time
def predictor(inputs):
    time.sleep(0.2)
    return [probe.hold(value["hold"]) if isinstance(value, dict) else value for value in inputs]
"""
AFTER = {
    "predictor_1": ["input"],
    "predictor_2": ["predictor_1"],
    "predictor_3": ["predictor_1"],
    "predictor_4": ["predictor_2", "predictor_3", "input"],
}
EDGES = "paths => paths.map(path => path.dataset.edge)"
BOXES = "boxes => boxes.map(box => box.getBoundingClientRect().toJSON())"
# Draws other stages in the page's place for them. `touched` has the names of the boxes that each edge meets, in order.
DRAWN = """async (given) => {
    const { graphView } = await import("./_dashboard/graph.js");
    const graph = document.getElementById("graph");
    const stages = Object.entries(given).map(([name, { after }]) => ({ name, after, waiting: 0, workers: [] }));
    graph.replaceChildren(graphView({ stages, finding: {} }, { cursor: null }, graph.clientWidth));
    const places = [...graph.querySelectorAll(".box, .end rect")].map((box) => [box, box.getBoundingClientRect()]);
    const paths = [...graph.querySelectorAll(".edge")];
    const touched = paths.map((path) => {
        const length = path.getTotalLength(), onScreen = path.getScreenCTM();
        const boxesAt = (at, margin) => {
            const { x, y } = path.getPointAtLength(at).matrixTransform(onScreen);
            const isNear = ([, box]) => Math.max(box.left - x, x - box.right, box.top - y, y - box.bottom) < margin;
            return places.filter(isNear).map(([{ parentNode: node }]) => node.dataset.key ?? node.textContent);
        };
        const between = Array.from({ length: length / 20 }, (_, step) => boxesAt(20 * step, -1));
        return [boxesAt(0, 1), between, boxesAt(length, 8)].flat(2).join(" ");
    });
    return {
        touched,
        edges: paths.map((path) => path.dataset.edge),
        boxes: places.slice(1, -1).map(([, place]) => place.toJSON()),
        fits: graph.scrollWidth === graph.clientWidth,
    };
}"""


@pytest.fixture(scope="module")
def server(serve_for_module, tmp_path_factory):
    stages = {name: {"after": after, "batch_size": 1} for name, after in AFTER.items()}
    folder = write_folder(tmp_path_factory.mktemp("graph"), ROUTES, HOLDS, ECHO, ECHO, config={"stages": stages})
    return serve_for_module(folder=folder)


def random_graph(seed, count=12):
    """Each stage's sources, by number, where 0 is the input."""
    chance = random.Random(seed)
    graph = [set(chance.sample(range(at + 1), min(at + 1, chance.choice([1, 1, 2])))) for at in range(count)]
    for unread in set(range(count)).difference(*graph):
        graph[chance.randrange(unread, count)].add(unread)
    return graph


def test_the_slow_branch_is_the_bottleneck_and_its_join_has_no_queue(visit, server, gate):
    id = server.submit([{"hold": gate}, 1, 2, 3])
    until(lambda: (stages := server.stages())[1]["oldest_seconds"] > 1 and stages[2]["totals"]["succeeded"] >= 4)
    assert {stage["name"]: stage["after"] for stage in server.stages()} == AFTER
    shown = run_command("status", server.folder).stdout
    assert re.search(r"^predictor_4 .* predictor_2, predictor_3, input$", shown, re.MULTILINE)
    assert "predictor_2 is the bottleneck" in shown

    page = visit(server.url)
    expect(page.locator(".node .count")).to_have_text(["0 waiting", "3 waiting", "0 waiting", "0 waiting"])
    expect(page.locator(".node.flagged text")).to_have_text(["predictor_2", "3 waiting", "bottleneck"])
    edges = [f"{source} {name}" for name, after in (AFTER | {"output": ["predictor_4"]}).items() for source in after]
    assert sorted(page.locator(".edge").evaluate_all(EDGES)) == sorted(edges)

    page.get_by_role("button", name=re.compile("predictor_2: 3 waiting.*bottleneck, after predictor_1")).focus()
    page.keyboard.press("Tab")
    with page.expect_response(re.compile("/failures")):
        pass  # The graph is drawn again, and the focus has to stay.
    page.keyboard.press("Enter")
    expect(page.locator(".stage[data-key=predictor_3]")).to_be_focused()
    server.http.post(f"/jobs/{id}/cancel")


def test_a_jobs_branches_lie_side_by_side_and_a_skipped_stage_has_no_row(visit, server):
    id = server.result(server.submit(["both ways"]))["id"]
    page = visit(f"{server.url}/#job={id}", viewport={"width": 320, "height": 640})
    expect(page.locator(".timings tbody th")).to_have_text(list(AFTER))
    waits, runs = (page.locator(f".timings .{kind}").evaluate_all(BOXES) for kind in ("waited", "ran"))
    assert waits[1]["left"] == waits[2]["left"]
    assert waits[3]["left"] == pytest.approx(max(runs[1]["right"], runs[2]["right"]), abs=4)
    assert runs[3]["right"] - waits[0]["left"] > 200, "the time line has the width of a phone to itself"

    page.goto(f"{server.url}/#job={server.result(server.submit(['one way']))['id']}")
    expect(page.locator(".timings tbody th")).to_have_text(["predictor_1", "predictor_3", "predictor_4"])


def test_twelve_stages_of_any_shape_are_drawn_clear_of_each_other_at_any_width(visit, serve):
    def stages_of(graph):
        names = ["input", *(f"predictor_{number}" for number in range(1, 13))]
        return {name: {"after": [names[at] for at in sorted(own)]} for name, own in zip(names[1:], graph, strict=True)}

    chain, fan = [{at} for at in range(12)], [{0}, *[{1}] * 10, set(range(2, 12))]
    server = serve(*[ECHO] * 12, config={"stages": {"default": {"workers": 0}} | stages_of(fan)}, ready=False)
    page = visit(server.url)
    expect(page.locator(".node text.flag")).to_have_text(["no worker"] * 12)
    for width in (320, 700, 1280):
        page.set_viewport_size({"width": width, "height": 800})
        page.wait_for_function("() => document.querySelector('#graph svg').clientWidth <= innerWidth")
        assert page.evaluate("document.documentElement.scrollWidth") == width
        for graph in (chain, fan, *map(random_graph, range(4))):
            drawn = page.evaluate(DRAWN, stages_of(graph))
            assert drawn["touched"] == drawn["edges"]
            assert len(drawn["edges"]) == sum(map(len, graph)) + 1
            for one, other in combinations(drawn["boxes"], 2):
                assert abs(one["x"] - other["x"]) > one["width"] or abs(one["y"] - other["y"]) > one["height"]
            assert drawn["fits"] or (width == 320 and graph not in (chain, fan))
