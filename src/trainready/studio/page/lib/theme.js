// The light or dark theme. It follows the system until the user chooses one.

import { h } from "./dom.js";
import { icon } from "./icons.js";
import { loadSetting, saveSetting } from "./storage.js";

const NEXT_THEME = { system: "light", light: "dark", dark: "system" };
const rootData = document.documentElement.dataset;
rootData.theme = loadSetting("theme") ?? "system";

export function themeButton(onChange) {
  const onclick = () => {
    rootData.theme = NEXT_THEME[rootData.theme] ?? "system";
    saveSetting("theme", rootData.theme);
    onChange();
  };
  const label = `Theme: ${rootData.theme}`;
  return h("button.theme.plain", { type: "button", onclick }, icon("theme"), label);
}
