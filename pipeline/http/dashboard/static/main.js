// Asks the server how it is once a second, while the page can be seen, and draws the answer.

import { clearRefusal, hideLogin, setUpKey, showLogin } from "./api-key.js";
import { read, RequestError } from "./api.js";
import { byId, patch } from "./dom.js";
import { clock, roughly } from "./format.js";
import { graphView, showCardOf } from "./graph.js";
import { JobPanel } from "./job-panel.js";
import { Lists } from "./lists.js";
import { findingView, totalsView } from "./overview.js";
import { Timeline } from "./plot.js";
import { ignoreRepeats } from "./repeats.js";
import { SendForm } from "./send-form.js";
import { stagesView } from "./stages.js";
import { setUpTheme } from "./theme.js";

const timeline = new Timeline();
const lists = new Lists();
const form = new SendForm();
const opened = new JobPanel(byId("opened"));

let overview = null;
let differingRounds = 0;
/** The server and the first stage's workers when the example was last read. New ones may have brought another. */
let exampleFrom = null;
let keyChanges = 0;
let startNextRound = () => {};

async function round() {
  const keyChangesBefore = keyChanges;
  overview = withSteadyFinding(await read(`_dashboard/overview?after=${timeline.after}`));
  timeline.add(overview.points, overview.now);
  const loaded = (stage) => stage.workers.filter(({ state }) => state !== "loading");
  const from = String([overview.started_at, loaded(overview.stages[0]).map(({ pid }) => pid)]);
  if (from !== exampleFrom) {
    const example = await read("_dashboard/form");
    document.title = byId("name").textContent = example.name;
    form.fill(example, await read("openapi.json"));
    exampleFrom = from;
  }
  form.offer(overview.stages.flatMap((stage) => stage.functions));
  await lists.refresh(overview.now, overview.is_team);
  if (keyChanges !== keyChangesBefore) return; // The key that read all this may have been forgotten since.
  if (overview.is_draining) showHealth("Draining", "warn");
  else if (overview.trouble) showHealth("Not ready", "bad", `${overview.trouble}.`);
  else if (overview.stages.every((stage) => loaded(stage).length || stage.is_on_demand)) showHealth("Ready", "good");
  else showHealth("Not ready", "warn");
  if (byId("main").hidden) {
    hideLogin();
    byId("main").hidden = false;
    route();
  }
  draw();
}

/** A load near a threshold would make the finding flicker, so one of another shape waits for three rounds. */
function withSteadyFinding(fresh) {
  const shape = ({ kind, stage, remedies }) => stage && `${kind} ${stage} ${remedies.length}`;
  differingRounds = overview && shape(overview.finding) !== shape(fresh.finding) ? (differingRounds + 1) % 3 : 0;
  return differingRounds ? { ...fresh, finding: overview.finding } : fresh;
}

function draw() {
  patch(byId("finding"), findingView(overview.finding));
  patch(byId("totals"), totalsView(overview, timeline));
  patch(byId("graph"), graphView(overview, timeline, byId("graph").clientWidth));
  patch(byId("stages"), stagesView(overview, timeline));
  const point = timeline.cursor !== null && timeline.current;
  patch(byId("moment"), point ? `at ${clock(point.time)}` : `the last ${roughly(timeline.span)}`);
}

function showHealth(text, tone, problem = "") {
  patch(byId("health"), text);
  byId("health").className = `badge ${tone}`;
  patch(byId("lost"), problem);
  byId("lost").hidden = !problem;
  byId("main").classList.toggle("stale", text === "Offline");
}

function lock(refusedKey) {
  byId("main").hidden = true;
  route();
  showHealth("Locked", "plain");
  showLogin(refusedKey);
}

function keyChanged(key) {
  keyChanges += 1;
  if (key === null) {
    lock(null);
    form.clearAnswer();
    for (const id of ["finding", "totals", "graph", "stages", "jobs", "failures", "notices"]) patch(byId(id));
  }
  startNextRound();
}

function route() {
  const id = new URLSearchParams(location.hash.slice(1)).get("job");
  if (!id || byId("main").hidden) return byId("dialog").close();
  opened.follow(id);
  if (!byId("dialog").open) byId("dialog").showModal();
}

function moveCursor({ target, clientX, type }) {
  const box = type !== "pointerleave" && target.closest(".plot")?.getBoundingClientRect();
  const cursor = box ? (clientX - box.left) / box.width : null;
  if (cursor === timeline.cursor) return;
  timeline.cursor = cursor;
  draw();
}

function nextRound() {
  return new Promise((resolve) => {
    startNextRound = resolve;
    document.onvisibilitychange = () => document.hidden || resolve();
    setTimeout(() => document.hidden || resolve(), 1000);
  });
}

setUpTheme();
setUpKey(keyChanged);
ignoreRepeats();
byId("main").onpointermove = byId("main").onpointerleave = moveCursor;
byId("range").onchange = ({ target }) => {
  timeline.seconds = Number(target.value);
  draw();
};
byId("graph").onclick = byId("graph").onkeydown = showCardOf;
window.onresize = () => byId("main").hidden || draw();
window.onhashchange = route;
// An `onclick` that gave false would cancel every click inside it.
byId("dialog").addEventListener("click", ({ target }) => target === byId("dialog") && byId("dialog").close());
byId("dialog").onclose = () => {
  if (byId("dialog").open) return; // The event comes late, and another job may have been opened since.
  opened.close();
  if (!byId("main").hidden) history.replaceState(null, "", location.pathname + location.search);
};

for (;;) {
  const keyChangesBefore = keyChanges;
  try {
    await round();
  } catch (error) {
    if (!(error instanceof RequestError)) reportError(error);
    if (error.status === 401 && error.isCertain) {
      if (keyChanges === keyChangesBefore) lock(error.key);
    } else if (error.status === 404 && error.isCertain) {
      byId("main").hidden = true;
      route();
      hideLogin();
      showHealth("Not found", "bad", "The server has no such pipeline, or your key may not call it.");
    } else {
      const age = byId("main").hidden ? "" : ` These figures are from ${clock(overview.now)}.`;
      showHealth("Offline", "bad", `${error.message}${age} Trying again…`);
      clearRefusal();
    }
  }
  if (keyChanges === keyChangesBefore) await nextRound();
}
