// The entry point. Draws the sidebar, and opens the view that the URL's hash names.

import { chatView } from "./chat/view.js";
import { takeTokenFromUrl } from "./lib/api.js";
import { emptyState } from "./lib/components.js";
import { h, render } from "./lib/dom.js";
import { icon } from "./lib/icons.js";
import { Screen } from "./lib/screen.js";
import { themeButton } from "./lib/theme.js";
import { machineView } from "./machine/view.js";
import { runView } from "./runs/run.js";
import { runsView } from "./runs/view.js";
import { trainView } from "./train/view.js";

const SECTIONS = { machine: "Machine", train: "Train", runs: "Runs", chat: "Chat" };

// A view takes a Screen and the URL's query, and returns a function that describes its content.
const VIEWS = new Map([
  ["machine", machineView],
  ["train", trainView],
  ["runs", runsView],
  ["run", runView],
  ["chat", chatView],
]);

const sidebar = document.getElementById("sidebar");
const main = document.getElementById("view");
let screen;

function notFoundView() {
  const homeLink = h("a.button", { href: "#/machine" }, "Go to Machine");
  return () => emptyState("There is no such page", homeLink);
}

function drawSidebar(section) {
  const links = Object.entries(SECTIONS).map(([name, title]) => {
    const props = { href: `#/${name}`, "aria-current": name === section && "page" };
    return h("a", props, icon(name), h("span", title));
  });
  const logo = h("img", { src: "icon.svg", alt: "" });
  render(sidebar, [
    h("div.brand", logo, h("span", "trainready ", h("small", "studio"))),
    h("nav", { "aria-label": "Views" }, links),
    themeButton(() => drawSidebar(section)),
  ]);
}

function openView() {
  const [, name = "machine", query] = location.hash.match(/^#\/([^?]+)\??(.*)/) ?? [];
  const section = name === "run" ? "runs" : name;
  const view = VIEWS.get(name) ?? notFoundView;

  screen?.close();
  main.replaceChildren();
  document.title = `${SECTIONS[section] ?? "Not found"} · trainready studio`;
  drawSidebar(section);
  screen = new Screen(main);
  screen.show(view(screen, new URLSearchParams(query)));
}

/** Keeps the browser from opening a file that is dropped outside the drop zone. */
function ignoreDroppedFiles(event) {
  if (event.dataTransfer.types.includes("Files")) event.preventDefault();
}

await takeTokenFromUrl();
document.getElementById("skip").onclick = () => main.focus();
addEventListener("hashchange", () => {
  openView();
  scrollTo(0, 0);
  main.focus({ preventScroll: true });
});
addEventListener("dragover", ignoreDroppedFiles);
addEventListener("drop", ignoreDroppedFiles);
openView();
