// The overview of a server of several pipelines: a card for each, which leads to its dashboard.

import { clearRefusal, currentKey, hideLogin, setUpKey, showLogin } from "./api-key.js";
import { read, RequestError } from "./api.js";
import { byId, h, patch } from "./dom.js";
import { badge, sentence, short, whole } from "./format.js";
import { setUpTheme } from "./theme.js";

const EVERY_MS = 2000;

/** For each pipeline, when it was last read and how many of its jobs had ended. */
const before = new Map();
let timer;

function rateOf({ name, jobs }) {
  const [then, ended] = before.get(name) ?? [];
  const now = [performance.now() / 1000, jobs && Object.values(jobs).reduce((sum, count) => sum + count, 0)];
  before.set(name, now);
  return jobs && typeof ended === "number" && now[1] >= ended ? (now[1] - ended) / (now[0] - then) : null;
}

function card(pipeline) {
  const { name, state, detail, workers, unfinished_inputs: unfinished, jobs } = pipeline;
  const figures = {
    "Jobs a second": short(rateOf(pipeline)),
    "Unfinished inputs": whole(unfinished),
    Workers: whole(workers),
    "Jobs that failed": whole(jobs && jobs.failed + jobs.timed_out),
  };
  const title = state === "failed" ? name : h("a", { href: `pipelines/${encodeURIComponent(name)}/` }, name);
  return h(
    "li.card.stage",
    { "data-key": name },
    h("div.row", h("h2", title), badge(state)),
    h("dl", Object.entries(figures).map(([label, value]) => h("div.figure", h("dt", label), h("dd", h("strong", value))))),
    h("p.hint", sentence(detail)),
  );
}

async function load() {
  const key = currentKey();
  let problem = "";
  try {
    const { pipelines } = await read("pipelines");
    if (key !== currentKey()) return;
    patch(byId("pipelines"), pipelines.length ? pipelines.map(card) : h("li.hint", "There is no pipeline for this key."));
    byId("main").hidden = false;
    hideLogin();
  } catch (error) {
    if (!(error instanceof RequestError)) reportError(error);
    if (key !== currentKey()) return;
    if (error.status === 401 && error.isCertain) {
      byId("main").hidden = true;
      patch(byId("pipelines"));
      showLogin(error.key);
    } else {
      problem = `${error.message} Trying again…`;
      clearRefusal();
    }
  }
  patch(byId("lost"), problem);
  byId("lost").hidden = !problem;
  byId("main").classList.toggle("stale", Boolean(problem));
  clearTimeout(timer);
  timer = setTimeout(() => document.hidden || load(), EVERY_MS);
}

setUpTheme();
setUpKey(load);
document.onvisibilitychange = () => document.hidden || load();
load();
