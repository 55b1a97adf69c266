// Making and updating elements. A string only ever becomes a text node; the page's policy forbids anything else.

const SVG_TAGS = new Set(["svg", "path", "rect", "line", "g", "text", "title"]);

export const byId = (id) => document.getElementById(id);

/** The top of the server. All its pages share their key and their choices under it. */
export const HOME = new URL(byId("home")?.href ?? ".", location.href).pathname;

/** h("p.hint", {title: "x"}, "text", child). Children that are null, undefined or false are left out. */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  if (classes.length) element.setAttribute("class", classes.join(" "));
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (isPresent(value)) element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...children.flat(Infinity).filter(isPresent));
  return element;
}

/** Makes the children of `parent` like `wanted`, changing only what differs, so focus and selections survive. */
export function patch(parent, ...wanted) {
  const keyed = new Map([...parent.children].filter(keyOf).map((child) => [keyOf(child), child]));
  const nodes = wanted.flat(Infinity).filter(isPresent).map((node) => (node instanceof Node ? node : new Text(node)));
  const keys = new Set(nodes.map(keyOf));
  for (const [key, child] of keyed) if (!keys.has(key)) child.remove();
  let at = parent.firstChild;
  for (const node of nodes) {
    const old = keyOf(node) ? keyed.get(keyOf(node)) : at && !keyOf(at) && at.nodeName === node.nodeName && at;
    if (old) update(old, node);
    if (old && old === at) at = at.nextSibling;
    else parent.insertBefore(old || node, at);
  }
  while (at) {
    const next = at.nextSibling;
    at.remove();
    at = next;
  }
}

/** A button that calls `show` with how many more to show: as many as there are already, so that few presses reach all. */
export function moreButton(noun, show) {
  const element = h("button.quiet.more", { hidden: true });
  const update = (shown, total) => {
    const rest = total - shown;
    const count = Math.min(rest, Math.max(20, shown), 5000);
    element.hidden = !rest;
    element.textContent = `Show ${count} more ${noun}${count === 1 ? "" : "s"}${count < rest ? ` of ${rest}` : ""}`;
    element.onclick = () => show(count);
  };
  return { element, update };
}

/** Storage can be forbidden, and then choices last only as long as the page. */
export function stored(area, name, value) {
  const item = `pipeline:${HOME}:${name}`;
  try {
    if (value === null) window[area].removeItem(item);
    else if (value !== undefined) window[area].setItem(item, value);
    return window[area].getItem(item);
  } catch {
    return null;
  }
}

function update(old, node) {
  if (old instanceof Text) {
    if (old.data !== node.data) old.data = node.data;
    return;
  }
  for (const name of old.getAttributeNames()) {
    if (name !== "open" && !node.hasAttribute(name)) old.removeAttribute(name); // `open` is the reader's choice.
  }
  for (const { name, value } of node.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  patch(old, [...node.childNodes]);
}

const isPresent = (value) => value !== null && value !== undefined && value !== false;
const keyOf = (node) => node.dataset?.key;
