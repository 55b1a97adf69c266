// One control for each field of an object's schema.

import { h } from "./dom.js";
import { limitsOf, resolved, skeleton, typeOf } from "./schema.js";

export class Fields {
  #container;
  #shown = null;
  #fields = [];

  constructor(container) {
    this.#container = container;
  }

  get isEmpty() {
    return !this.#fields.length;
  }

  /** A schema that is no object has no fields. What was typed stays, where the field is still there. */
  show(schema, api) {
    const { properties = {}, required = [] } = resolved(schema, api);
    const wanted = Object.entries(properties).map(([name, own]) => ({
      name,
      schema: resolved(own, api),
      isRequired: required.includes(name),
      hint: [typeOf(own, api).join(""), required.includes(name) ? "required" : [], limitsOf(own, api)].flat().join(", "),
    }));
    if (this.#shown === (this.#shown = JSON.stringify(wanted))) return;
    const typed = new Map(this.#fields.map(({ name, control }) => [name, control.value]));
    this.#fields = wanted.map((field) => ({ ...field, control: controlFor(field, api) }));
    for (const { name, control } of this.#fields) if (typed.has(name)) control.value = typed.get(name);
    const label = ({ name, hint, schema, control }) =>
      h(control.tagName === "TEXTAREA" ? "label.wide" : "label", h("span", h("code", name), " ", h("span.hint", hint)), control,
        schema.description ? h("span.hint", schema.description) : null);
    this.#container.replaceChildren(...this.#fields.map(label));
  }

  /** Returns the entries of `value` for which there is no field. */
  fill(value) {
    const entries = new Map(value?.constructor === Object ? Object.entries(value) : []);
    for (const { name, schema, control } of this.#fields) {
      const own = entries.get(name);
      const isMissing = own === undefined || (isText(schema) && own === null);
      control.value = isMissing ? "" : isText(schema) && typeof own === "string" ? own : JSON.stringify(own);
      entries.delete(name);
    }
    return [...entries];
  }

  /** Each as `"name": value`. An empty field is left out, unless it is text that is required. `check` raises for bad JSON. */
  entries(check) {
    return this.#fields.flatMap(({ name, schema, isRequired, control }) => {
      const text = isText(schema) ? control.value : control.value.trim();
      if (!text && !(isRequired && isText(schema))) return [];
      if (!isText(schema)) check(text, `The field ${name} is`);
      return [`${JSON.stringify(name)}: ${isText(schema) ? JSON.stringify(text) : text}`];
    });
  }
}

/** Any control but that of a text holds JSON. */
function controlFor({ schema, isRequired }, api) {
  const choices = choicesOf(schema);
  const none = h("option", { value: "" }, isRequired ? "(choose one)" : "(not sent)");
  if (choices) return h("select", none, choices.map((one) => h("option", { value: JSON.stringify(one) }, String(one))));
  if (schema.type === "integer" || schema.type === "number") return h("input", { autocomplete: "off" });
  if (isText(schema)) return h("textarea", { rows: 1 });
  return h("textarea.mono", { rows: 2, spellcheck: "false", placeholder: JSON.stringify(skeleton(schema, api)) });
}

const choicesOf = (schema) => ("const" in schema ? [schema.const] : schema.type === "boolean" ? [true, false] : schema.enum);
const isText = (schema) => schema.type === "string" && !choicesOf(schema);
