// Figures, as they are shown.

import { h } from "./dom.js";

const NONE = "–";
const SHORT = new Intl.NumberFormat("en", { maximumSignificantDigits: 3, notation: "compact" });
const WHOLE = new Intl.NumberFormat("en");
const TONES = {
  ...{ succeeded: "good", ready: "good", failed: "bad", running: "live", busy: "live" },
  ...{ timed_out: "warn", loading: "warn", draining: "warn" },
};

const orNone = (format) => (value) => (value === null || value === undefined ? NONE : format(value));

export const whole = orNone((value) => WHOLE.format(value));
export const short = orNone((value) => SHORT.format(value < 1 ? value.toFixed(2) : value));
export const percent = orNone((share) => `${share < 0.01 ? short(100 * share) : Math.round(100 * share)}%`);
export const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;
export const words = (name) => name.replaceAll("_", " ");
export const clock = (seconds) => new Date(1000 * seconds).toLocaleTimeString();
export const epoch = (timestamp) => Date.parse(timestamp) / 1000;
export const badge = (state) => h(`span.badge.${TONES[state] ?? "plain"}`, words(state));

export const duration = orNone((seconds) => {
  if (seconds < 0.9995) return `${short(1000 * seconds)} ms`;
  if (seconds < 120) return `${short(seconds)} s`;
  if (seconds < 7200) return `${short(seconds / 60)} min`;
  return seconds < 172_800 ? `${short(seconds / 3600)} h` : `${short(seconds / 86_400)} d`;
});

export const bytes = orNone((size) => {
  const power = Math.min(4, Math.floor(Math.log10(Math.max(1, size * 1.0005)) / 3));
  return `${short(size / 1000 ** power)} ${["B", "kB", "MB", "GB", "TB"][power]}`;
});

/** A whole number of the largest unit of which there are at least three, so that rounding changes it by a sixth at most. */
export function roughly(seconds) {
  const [size, unit] = [[86400, "d"], [3600, "h"], [60, "min"]].find(([size]) => seconds >= 3 * size) ?? [1, "s"];
  return `${Math.round(seconds / size)} ${unit}`;
}

/** `now` is the server's, as the browser's clock may differ. */
export function ago(time, now) {
  const text = now - time < 3 ? "just now" : `${roughly(now - time)} ago`;
  return h("time.hint", { title: new Date(1000 * time).toLocaleString() }, text);
}

/** The server's sentences mark code with backticks. */
export const sentence = (text) => text.split("`").map((part, i) => (i % 2 ? h("code", part) : part));
