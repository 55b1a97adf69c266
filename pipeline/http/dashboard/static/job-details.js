// What a job was sent with, which workers ran it, the inputs that failed, and how its webhook fared.

import { h } from "./dom.js";

export function detailsView({ params, function: name, runs, previews, webhook, metadata }) {
  const rows = [
    ["Params", params && JSON.stringify(params)],
    ["Function", name],
    ["Metadata", metadata && JSON.stringify(metadata)],
    ...runs.map(({ stage, version, worker }) => [stage, `version ${version}, worker ${worker}`]),
    ...Object.entries(previews).map(([index, preview]) => [`Failed input ${index}`, preview]),
    ["Webhook", webhook],
  ].filter(([, text]) => text);
  return rows.flatMap(([title, text]) => [h("dt", title), h("dd.mono", text)]);
}
