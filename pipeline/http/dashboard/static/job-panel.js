// One job, with its chunks, its outputs and its buttons. The panel goes on asking after the job's end, because anybody
// may retry or delete it.

import { events, jobPath, readSummaries, request, sleep } from "./api.js";
import { Chunks } from "./chunks.js";
import { h, patch } from "./dom.js";
import { Files } from "./files.js";
import { badge, counted, duration, epoch, whole } from "./format.js";
import { detailsView } from "./job-details.js";
import { jobLink } from "./lists.js";
import { outputsView } from "./outputs.js";
import { timingsView } from "./stage-timings.js";

/** Each action has a button of its own that stays in its place, so a second press can never undo the first. */
const ACTIONS = { Cancel: ["queued", "running"], Retry: ["failed", "timed_out", "cancelled"] };

const GONE = "There is no such job now. It was deleted, or it ended longer ago than keep_results, or /predict returned it over 10 s ago.";

export class JobPanel {
  #element;
  #job = null;

  constructor(element) {
    this.#element = element;
  }

  follow(id) {
    this.close();
    this.#job = new FollowedJob(id);
    this.#element.append(...this.#job.elements);
    this.#element.hidden = false;
  }

  close() {
    this.#job?.stop();
    this.#element.replaceChildren();
    this.#element.hidden = true;
  }
}

class FollowedJob {
  #id;
  #head = h("div.stack", h("p.hint", "Loading…"));
  #readError = h("p.error", { role: "alert" });
  #actionError = h("p.error", { role: "alert" });
  #results = h("div.stack");
  #facts = h("dl.facts");
  #details = h("details", h("summary", "Params, versions and workers"), this.#facts);
  elements = [this.#head, this.#readError, this.#actionError, this.#results, this.#details];

  /** What is shown of the job from its submission or its last retry. */
  #run = null;
  #status = null;
  #reads = 0;
  #isActing = false;
  #isStopped = false;

  constructor(id) {
    this.#id = id;
    this.#head.onclick = ({ target }) => {
      if (target.dataset.action && target.getAttribute("aria-disabled") !== "true") this.#act(target.dataset.action);
    };
    this.#details.ontoggle = () => this.#showDetails();
    this.#startRun();
    this.#poll();
  }

  stop() {
    this.#isStopped = true;
    this.#run.stopping.abort();
  }

  #startRun() {
    this.#run?.stopping.abort();
    const stopping = new AbortController();
    const files = new Files(this.#id, stopping.signal);
    this.#run = { stopping, files, chunks: new Chunks(files), after: "", endedAt: null, isListening: false };
    this.#results.replaceChildren(this.#run.chunks.element);
  }

  async #poll() {
    for (; !this.#isStopped && this.#status !== "gone"; await sleep(1000)) {
      if (!document.hidden) await this.#refresh();
    }
  }

  async #refresh() {
    const turn = ++this.#reads;
    const job = await readSummaries([this.#id]).then((found) => found.get(this.#id), (error) => error);
    if (turn !== this.#reads || this.#isStopped) return;
    if (job instanceof Error) return patch(this.#readError, `${job.message} Trying again…`);
    const status = job?.status ?? "gone";
    if (status !== this.#status || this.#readError.textContent) patch(this.#actionError);
    this.#status = status;
    patch(this.#readError, !job && GONE);
    patch(this.#head, job ? headView(job) : h("div.row", h("span.state", badge("gone")), h("span.mono.cut", this.#id)));
    this.#details.hidden = !job;
    if (!job) return;
    this.#showDetails();
    // The end event gives its time to the millisecond only.
    const { endedAt } = this.#run;
    if (endedAt !== null && Math.abs(endedAt - job.finished_at) > 0.002) this.#startRun();
    if (this.#run.endedAt === null && !this.#run.isListening) this.#listen(this.#run, job.after);
  }

  async #showDetails() {
    if (!this.#details.open) return;
    const details = await request(`${jobPath(this.#id)}/_details`).then((reply) => reply.json(), () => null);
    if (details) patch(this.#facts, detailsView(details));
  }

  /** Reads the events until the end or until they are cut off. The next refresh takes them up where they stopped. */
  async #listen(run, after) {
    run.isListening = true;
    try {
      for await (const { id, kind, data } of events(`${jobPath(this.#id)}/events`, run.after, run.stopping.signal)) {
        if (run.stopping.signal.aborted) return;
        run.after = id;
        if (kind === "chunk") run.chunks.add(data);
        if (kind === "reset") run.chunks.reset(data);
        if (kind === "end") {
          run.endedAt = epoch(data.finished_at);
          this.#results.prepend(timingsView(data, after) ?? "");
          this.#results.append(outputsView(data, run.chunks, run.files));
          this.#refresh();
        }
      }
    } catch (error) {
      if (error.status === undefined) throw error;
      // A lost connection is for the next refresh to report, which knows whether it is still lost.
      if (error.status && run === this.#run) patch(this.#readError, `${error.message} Trying again…`);
    } finally {
      run.isListening = false;
    }
  }

  async #act(action) {
    if (this.#isActing) return;
    this.#isActing = true;
    patch(this.#actionError);
    try {
      await (await request(`${jobPath(this.#id)}/${action}`, { method: "POST" })).body?.cancel();
    } catch (error) {
      patch(this.#actionError, `The ${action} ${error.isCertain ? "was refused" : "may not have arrived"}. ${error.message}`);
    }
    await this.#refresh();
    this.#isActing = false;
  }
}

function headView({ id, status, done, total, queue_position, created_at, finished_at }) {
  const facts = finished_at
    ? `${counted(total, "input")} in ${duration(finished_at - created_at)}`
    : status === "queued"
      ? `${counted(queue_position, "input")} ahead of it`
      : `${whole(done)} of ${counted(total, "input")} done`;
  // `disabled` would take the focus away from the button.
  const button = ([label, statuses]) =>
    h("button", { "data-action": label.toLowerCase(), "aria-disabled": String(!statuses.includes(status)) }, label);
  return [
    h(
      "div.job-head",
      h("div.row", h("span.state", { role: "status" }, badge(status)), h("span", facts)),
      status !== "succeeded" && h("div.row", Object.entries(ACTIONS).map(button)),
    ),
    h("p.hint", h("a.mono", { href: jobLink(id) }, id), ` · sent ${new Date(1000 * created_at).toLocaleString()}`),
    !finished_at && h("progress", { max: total, value: done > 0 && done, "aria-label": "Inputs done" }),
  ];
}
