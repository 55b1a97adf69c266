// The stages, in order, each with its figures and its workers.

import { h } from "./dom.js";
import { badge, bytes, counted, duration, percent, short, whole, words } from "./format.js";
import { TONES } from "./overview.js";

export const FLAGS = { full: "bottleneck", queueing: "bottleneck", loading: "loading", unstaffed: "no worker" };
const MOST_DOTS = 16;

export function stagesView({ stages, finding }, timeline) {
  return stages.map((stage) => stageView(stage, flagOf(stage, finding), timeline));
}

/** The key in FLAGS of what is the matter with it, if anything is. */
export function flagOf({ name, workers, is_on_demand: isOnDemand }, finding) {
  const lack = workers.length ? workers.every(({ state }) => state === "loading") && "loading" : !isOnDemand && "unstaffed";
  return lack || (finding.stage === name && finding.kind);
}

/** Now, or at the moment that the pointer is on. */
export const waitingAt = (stage, timeline) =>
  timeline.cursor === null ? stage.waiting : timeline.current?.stages[stage.name]?.waiting;

function stageView(stage, flag, timeline) {
  const now = timeline.current?.stages[stage.name] ?? {};
  const loaded = stage.workers.find(({ state }) => state !== "loading");
  const figure = (label, field, format, { value = now[field], note, top } = {}) => {
    const pick = (point) => point.stages[stage.name]?.[field];
    note ??= `peak ${format(timeline.peak(pick))}`;
    return h(
      "div.figure",
      h("dt", label),
      h("dd", h("strong", { "data-figure": field }, format(value)), h("span.hint", note)),
      h("dd.wide", timeline.plot(label, format, [pick], top)),
    );
  };
  return h(
    `li.card.stage.${flag ? `flagged.${TONES[flag]}` : "live"}`,
    { "data-key": stage.name, tabindex: -1 },
    h("div.row", h("h3", stage.name), flag && h(`span.badge.${TONES[flag]}`, FLAGS[flag])),
    h(
      "dl",
      figure("Waiting", "waiting", whole, { value: waitingAt(stage, timeline), note: waitingNote(stage) }),
      figure("Inputs a second", "rate", short),
      figure("Batch size", "batch", short, { note: loaded?.batch_size ? `up to ${whole(loaded.batch_size)}` : undefined }),
      figure("Utilisation", "busy", percent, { top: 1 }),
    ),
    workersView(stage),
  );
}

function waitingNote({ waiting, delayed, oldest_seconds }) {
  if (delayed) return `${whole(delayed)} delayed by Retry`;
  return waiting ? `oldest ${duration(oldest_seconds)}` : undefined;
}

function workersView({ workers, restarts, is_on_demand: isOnDemand }) {
  const busy = workers.filter(({ state }) => state === "busy").length;
  const remote = workers.filter((worker) => worker.is_remote).length;
  const replaced = Object.entries(restarts).filter(([, count]) => count);
  return h(
    "details.workers",
    h(
      "summary",
      !workers.length && isOnDemand ? "Unloaded until an input comes" : `${counted(workers.length, "worker")}${remote ? `, ${remote} remote` : ""}`,
      h(
        "span.dots",
        { role: "img", "aria-label": `${busy} busy`, title: `${busy} busy` },
        workers.slice(0, MOST_DOTS).map(({ state }) => h(`span.dot.${state}`)),
      ),
    ),
    h("ul", workers.map(workerView)),
    replaced.length > 0 && h("p.hint", `Replaced: ${replaced.map(([why, count]) => `${count} ${words(why)}`).join(", ")}`),
  );
}

function workerView(worker) {
  const facts = [
    worker.hardware,
    worker.load_seconds !== null && `loaded in ${duration(worker.load_seconds)}`,
    worker.max_wait && `waits up to ${duration(worker.max_wait)}`,
    worker.load !== null && `load ${short(worker.load)}`,
    worker.memory !== null && `${bytes(worker.memory)} in memory`,
  ];
  return h(
    "li",
    h("div.row", badge(worker.state), h("span", `${worker.host}, pid ${worker.pid}`), worker.is_remote && badge("remote")),
    h("p.hint", facts.filter(Boolean).join(" · ")),
  );
}
