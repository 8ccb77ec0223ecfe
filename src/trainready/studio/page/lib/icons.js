// Line icons, drawn on a 24 by 24 grid.

import { h } from "./dom.js";

const PATHS = {
  machine:
    "M6 6h12v12H6zM10 10h4v4h-4zM9.5 3v3M14.5 3v3M9.5 18v3M14.5 18v3M3 9.5h3M3 14.5h3M18 9.5h3M18 14.5h3",
  train: "M4 7h9M17 7h3M4 17h3M11 17h9M13 4.5h4v5h-4zM7 14.5h4v5H7z",
  runs: "M4 4v16h16M8 6c1 7 4 10 12 10",
  chat: "M4 5h16v11H10l-4 4v-4H4z",
  theme: "M12 4a8 8 0 1 0 0 16 8 8 0 0 0 0-16v16M12 9l5-3M12 14l7.5-4.5M12 19l8-5",
  upload: "M12 16V4M7 9l5-5 5 5M4 15v5h16v-5",
  remove: "M7 7l10 10M17 7L7 17",
  done: "M5 12.5l4.5 4.5L19 7.5",
};

export const icon = (name) =>
  h("svg.icon", { viewBox: "0 0 24 24", "aria-hidden": "true" }, h("path", { d: PATHS[name] }));
