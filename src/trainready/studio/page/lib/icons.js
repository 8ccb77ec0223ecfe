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
  add: "M12 5v14M5 12h14",
  options: "M6 4v6M6 14v6M12 4v10M12 18v2M18 4v2M18 10v10M4 14h4M10 18h4M16 6h4",
  list: "M4 7h16M4 12h16M4 17h16",
  attach:
    "M19 11l-7.5 7.5a4.6 4.6 0 0 1-6.5-6.5l8-8a3.1 3.1 0 0 1 4.4 4.4l-8 8a1.5 1.5 0 0 1-2.2-2.2L14 7.5",
  file: "M6 3h8l4 4v14H6zM14 3v4h4M9 12h6M9 16h6",
  copy: "M9 9h11v11H9zM15 9V4H4v11h5",
  edit: "M4 20l1-5L16 4l4 4L9 19zM13.5 6.5l4 4",
  again: "M19.5 13a7.6 7.6 0 1 1-1.6-5.8L20 9.5M20 4.5v5h-5",
  raw: "M8 7l-5 5 5 5M16 7l5 5-5 5M13.5 5l-3 14",
  previous: "M14.5 6l-6 6 6 6",
  next: "M9.5 6l6 6-6 6",
  done: "M5 12.5l4.5 4.5L19 7.5",
};

export const icon = (name) =>
  h("svg.icon", { viewBox: "0 0 24 24", "aria-hidden": "true" }, h("path", { d: PATHS[name] }));
