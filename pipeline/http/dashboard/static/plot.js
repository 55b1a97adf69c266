// Plots of the last minutes. They share one span of time and one cursor.

import { h } from "./dom.js";

const WIDTH = 300;
const HEIGHT = 60;
const GAP_SECONDS = 7; // Points come every 2 s. A longer silence is an outage, and is not drawn across.

export class Timeline {
  points = [];
  now = 0;
  seconds = 300;
  /** Where the pointer is, as a share of a plot's width. */
  cursor = null;

  /** For the next request: see `after` in routes.py. */
  get after() {
    return Math.ceil(1000 * (this.points.at(-1)?.time ?? 0));
  }

  add(points, now) {
    const isKept = ({ time }) => time > now - 900 && time <= now;
    this.points = [...this.points, ...points.filter(({ time }) => 1000 * time > this.after)].filter(isKept);
    this.now = now;
  }

  /** The point under the cursor, or else the latest. */
  get current() {
    const time = this.cursor === null ? this.now : this.#start + this.cursor * (this.now - this.#start);
    const distance = (point) => Math.abs(point.time - time);
    const nearest = this.points.reduce((best, point) => (distance(point) < distance(best) ? point : best), this.points[0]);
    return nearest && distance(nearest) < GAP_SECONDS ? nearest : undefined;
  }

  /** A young server's few points fill the width, down to a minute. */
  get #start() {
    return Math.max(this.now - this.seconds, Math.min(this.points[0]?.time ?? this.now, this.now - 60));
  }

  get span() {
    return this.now - this.#start;
  }

  /** `picks` take a point to a value. The first is filled, and a second is a dashed line behind it. */
  plot(label, format, picks, top) {
    const start = this.#start;
    const shown = this.points.filter(({ time }) => time >= start - GAP_SECONDS);
    const peak = Math.max(0, ...picks.flatMap((pick) => shown.map((point) => pick(point) ?? 0)));
    const x = (time) => ((WIDTH * (time - start)) / (this.now - start)).toFixed(1);
    const y = (value) => (HEIGHT - 1 - ((HEIGHT - 3) * value) / (top ?? (peak || 1))).toFixed(1);
    const [first, second] = picks.map((pick) => runs(shown, pick).map((run) => run.map(([t, v]) => [x(t), y(v)])));
    const line = (run) => `M${run.join("L")}h0`;
    const area = (run) => `${line(run)}V${HEIGHT}H${run[0][0]}Z`;
    const at = this.cursor !== null && (WIDTH * this.cursor).toFixed(1);
    const summary = `${label}: at most ${format(peak)} in the time shown`;
    return h(
      "svg.plot",
      { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, preserveAspectRatio: "none", role: "img", "aria-label": summary },
      h("path.area", { d: first.map(area).join("") }),
      second && h("path.second", { d: second.map(line).join("") }),
      h("path.line", { d: first.map(line).join("") }),
      at && h("line.cursor", { x1: at, x2: at, y1: 0, y2: HEIGHT }),
    );
  }

  peak(pick) {
    const values = this.points.filter(({ time }) => time >= this.#start).map(pick);
    return values.reduce((most, value) => (typeof value === "number" ? Math.max(most ?? 0, value) : most), null);
  }
}

/** The unbroken stretches, as lists of [time, value]. */
function runs(points, pick) {
  const found = [];
  let last = -Infinity;
  for (const point of points) {
    const value = pick(point) ?? null;
    if (value !== null && point.time - last > GAP_SECONDS) found.push([]);
    if (value !== null) found.at(-1).push([point.time, value]);
    last = value === null ? -Infinity : point.time;
  }
  return found;
}
