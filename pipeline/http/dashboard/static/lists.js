// The lists of jobs, failures and notices.

import { read, readSummaries } from "./api.js";
import { byId, h, patch } from "./dom.js";
import { ago, badge, counted, duration, epoch, whole, words } from "./format.js";

const PAGE = 8;

export const jobLink = (id) => `#job=${encodeURIComponent(id)}`;

export class Lists {
  /** The cursors of the pages of jobs that led to this one. */
  #cursors = [];
  #next = null;
  #turn = 0;
  #now = 0;
  #failures = [];
  #isTeam = false;

  constructor() {
    const go = (cursors) => {
      this.#cursors = cursors;
      this.#next = null;
      this.#showJobs(true).catch(() => {}); // The next round reports a lost server.
    };
    byId("status").onchange = () => go([]);
    byId("older").onclick = () => this.#next && go([...this.#cursors, this.#next]);
    byId("newer").onclick = () => go(this.#cursors.slice(0, -1));
    const field = byId("find").elements.job;
    field.oninput = () => patch(byId("unfound"));
    byId("find").onsubmit = async (event) => {
      event.preventDefault();
      try {
        location.hash = jobLink(await wholeId(field.value.trim().replace(/^"|",?$/g, "")));
        patch(byId("unfound"));
      } catch (error) {
        patch(byId("unfound"), `That id could not be looked up. ${error.message}`);
      }
    };
  }

  async refresh(now, isTeam) {
    this.#now = now;
    this.#isTeam = isTeam;
    const told = isTeam ? { notices: [] } : read("notices");
    const [{ notices }] = await Promise.all([told, this.#showFailures(), this.#showJobs(false)]);
    const none = isTeam ? "A team's key cannot read the notices." : "There are no notices.";
    fill(byId("notices"), notices.map((notice) => noticeRow(notice, now)), none);
  }

  /** The figures above the lists count every team's jobs, so an empty list has to say why it differs. */
  get #whose() {
    return this.#isTeam ? " of your team" : "";
  }

  async #showFailures() {
    const list = byId("failures");
    const latest = await read("_dashboard/failures");
    const jobs = await readSummaries(idsIn(list));
    const isHeld = isAimedAt(list);
    const fresh = (failure) => latest.find(({ id }) => id === failure.id) ?? failure;
    this.#failures = isHeld ? this.#failures.map(fresh) : latest;
    const row = (failure) => failureRow(failure, this.#now, isHeld && !latest.includes(failure) && changeOf(failure, jobs));
    fill(list, this.#failures.map(row), `No job${this.#whose} that is still kept has failed.`);
  }

  async #showJobs(wasAsked) {
    const [status, cursor, turn] = [byId("status").value, this.#cursors.at(-1), ++this.#turn];
    const query = new URLSearchParams({ limit: PAGE, ...(status && { status }), ...(cursor && { cursor }) });
    const page = await read(`jobs?${query}`);
    const list = byId("jobs");
    const [listed, shown] = [page.jobs.map(({ id }) => id), idsIn(list)];
    const jobs = await readSummaries([...new Set([...listed, ...shown])]);
    if (turn !== this.#turn) return;
    const ids = isAimedAt(list) && !wasAsked ? shown : listed.filter((id) => jobs.has(id));
    const none = status ? `There are no ${words(status)} jobs${this.#whose}.` : `No jobs${this.#whose} yet, or none still kept.`;
    fill(list, ids.map((id) => jobRow(id, jobs.get(id), this.#now)), none);
    this.#next = page.next;
    byId("older").disabled = !page.next;
    byId("newer").disabled = !cursor;
  }
}

/** The list shows only the start of an id, so that is what people copy. */
async function wholeId(typed) {
  if (!/^[0-9a-f]{8,16}$/.test(typed)) return typed;
  const matching = (ids) => ids.filter((id) => id.startsWith(typed));
  let found = matching(idsIn(byId("jobs")));
  for (let cursor = ""; !found.length && cursor !== null; ) {
    const page = await read(`jobs?limit=1000${cursor && `&cursor=${cursor}`}`);
    [found, cursor] = [matching(page.jobs.map(({ id }) => id)), page.next];
  }
  return found.length === 1 ? found[0] : typed;
}

/** Rows do not move while somebody is about to choose one, though they are still brought up to date. */
function isAimedAt(list) {
  return Boolean(list.querySelector(matchMedia("(hover: hover)").matches ? "a:hover, a:focus-visible" : "a:focus-visible"));
}

const idsIn = (list) => [...list.querySelectorAll("[data-key]")].map((row) => row.dataset.key);
const fill = (list, rows, none) => patch(list, rows.length ? rows : h("li.empty", none));

/** What has become of a failed job, or false if it is still as it was listed. */
function changeOf({ id, finished_at }, jobs) {
  return jobs.get(id)?.finished_at !== finished_at && (jobs.get(id)?.status ?? "gone");
}

/** `job` is missing if it is no longer kept. */
function jobRow(id, job, now) {
  const figures = ({ done, total, created_at, finished_at }) => [
    h("span.hint", finished_at || !done ? counted(total, "input") : `${whole(done)} of ${whole(total)}`),
    h("span.hint", finished_at ? duration(finished_at - created_at) : ""),
    ago(created_at, now),
  ];
  const name = h("span.mono.cut", { title: id }, id.slice(0, 8));
  return h("li", { "data-key": id }, h("a.job-row", { href: jobLink(id) }, badge(job?.status ?? "gone"), name, job && figures(job)));
}

function failureRow(failure, now, change) {
  const share = failure.total > 1 ? ` · ${whole(failure.failed)} of ${whole(failure.total)} inputs` : "";
  return h(
    "li",
    { "data-key": failure.id },
    h(
      "a",
      { href: jobLink(failure.id), class: change && "past" },
      h("div.row", h("span.message", failure.message), h("span.gap"), ago(failure.finished_at, now)),
      h("div.hint.cut", change ? `Now ${words(change)}` : `${failure.stage} · ${words(failure.code)}${share}`),
    ),
  );
}

function noticeRow({ time, source, text }, now) {
  const heading = h("div.row", h("span.badge.plain", source), h("span.gap"), ago(epoch(time), now));
  return h("li", heading, h("p.text", text));
}
