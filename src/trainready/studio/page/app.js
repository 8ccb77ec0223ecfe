// The entry point. Draws the sidebar, and opens the view that the URL's hash names.

import { get, takeTokenFromUrl } from "./lib/api.js";
import { emptyState, errorBox } from "./lib/components.js";
import { h, render } from "./lib/dom.js";
import { icon } from "./lib/icons.js";
import { Screen } from "./lib/screen.js";
import { themeButton } from "./lib/theme.js";

const SECTIONS = { machine: "Machine", train: "Train", runs: "Runs", chat: "Chat" };

// A view takes a Screen and the URL's query, and returns a function that describes its content.
// Each is imported on first use, because a new tab spends most of its time on requests for modules.
const VIEWS = new Map([
  ["machine", async () => (await import("./machine/view.js")).machineView],
  ["train", async () => (await import("./train/view.js")).trainView],
  ["runs", async () => (await import("./runs/view.js")).runsView],
  ["run", async () => (await import("./runs/run.js")).runView],
  ["chat", async () => (await import("./chat/view.js")).chatView],
]);

const sidebar = document.getElementById("sidebar");
const main = document.getElementById("view");
const tokenTaken = takeTokenFromUrl();
let screen;

function notFoundView() {
  const homeLink = h("a.button", { href: "#/machine" }, "Go to Machine");
  return () => emptyState("There is no such page", homeLink);
}

/** Stands in for a view whose import has failed. A browser tries that again only after a reload. */
function notLoadedView() {
  const server = screen.poll(() => get("about"));
  const failure = { message: "this view could not be loaded" };
  return () => (server.error ? errorBox(server.error) : errorBox(failure, () => location.reload()));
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

async function openView() {
  const [, name = "machine", query] = location.hash.match(/^#\/([^?]+)\??(.*)/) ?? [];
  const section = name === "run" ? "runs" : name;
  const imported = VIEWS.get(name)?.().catch(() => notLoadedView) ?? notFoundView;

  screen?.close();
  main.replaceChildren();
  document.title = `${SECTIONS[section] ?? "Not found"} · trainready studio`;
  drawSidebar(section);
  const opened = (screen = new Screen(main));
  const [view] = await Promise.all([imported, tokenTaken]);
  if (opened === screen) screen.show(view(screen, new URLSearchParams(query)));
}

/** Keeps the browser from opening a file that is dropped outside the drop zone. */
function ignoreDroppedFiles(event) {
  if (event.dataTransfer.types.includes("Files")) event.preventDefault();
}

document.getElementById("skip").onclick = () => main.focus();
addEventListener("hashchange", () => {
  openView();
  scrollTo(0, 0);
  main.focus({ preventScroll: true });
});
addEventListener("dragover", ignoreDroppedFiles);
addEventListener("drop", ignoreDroppedFiles);
openView();
