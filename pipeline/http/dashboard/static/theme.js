// Light or dark: the system's choice, unless the reader makes another.

import { byId, stored } from "./dom.js";

const THEMES = ["auto", "light", "dark"];

export function setUpTheme() {
  const root = document.documentElement;
  const use = (theme) => {
    root.dataset.theme = theme;
    byId("theme").textContent = `Theme: ${theme}`;
  };
  use(stored("localStorage", "theme") ?? "auto");
  byId("theme").onclick = () => {
    use(THEMES[(THEMES.indexOf(root.dataset.theme) + 1) % THEMES.length]);
    stored("localStorage", "theme", root.dataset.theme);
  };
}
