// Light or dark: as the system has it, until the user chooses.

import { h } from "./dom.js";
import { icon } from "./icons.js";
import { recall, remember } from "./storage.js";

const NEXT = { system: "light", light: "dark", dark: "system" };
const root = document.documentElement.dataset;
root.theme = recall("theme") ?? "system";

export function themeButton(changed) {
  const onclick = () => {
    remember("theme", (root.theme = NEXT[root.theme] ?? "system"));
    changed();
  };
  return h(
    "button.theme.plain",
    { type: "button", onclick },
    icon("theme"),
    `Theme: ${root.theme}`,
  );
}
