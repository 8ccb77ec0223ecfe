// The frame around the views, and which view the address names.

import { chat } from "./chat/view.js";
import { takeToken } from "./lib/api.js";
import { h, render } from "./lib/dom.js";
import { icon } from "./lib/icons.js";
import { empty } from "./lib/parts.js";
import { Screen } from "./lib/screen.js";
import { themeButton } from "./lib/theme.js";
import { machine } from "./machine/view.js";
import { run } from "./runs/run.js";
import { runs } from "./runs/view.js";
import { train } from "./train/view.js";

const SECTIONS = { machine: "Machine", train: "Train", runs: "Runs", chat: "Chat" };
const VIEWS = new Map(Object.entries({ machine, train, runs, run, chat }));
const [side, main] = ["side", "view"].map((id) => document.getElementById(id));
let screen;

const nowhere = () => () =>
  empty("There is no such page", h("a.button", { href: "#/machine" }, "Go to Machine"));

function drawSide(section) {
  const link = ([name, title]) =>
    h(
      "a",
      { href: `#/${name}`, "aria-current": name === section && "page" },
      icon(name),
      h("span", title),
    );
  render(side, [
    h(
      "div.brand",
      h("img", { src: "icon.svg", alt: "" }),
      h("span", "trainready ", h("small", "studio")),
    ),
    h("nav", { "aria-label": "Views" }, Object.entries(SECTIONS).map(link)),
    themeButton(() => drawSide(section)),
  ]);
}

function open() {
  const [, name = "machine", query] = location.hash.match(/^#\/([^?]+)\??(.*)/) ?? [];
  const section = name === "run" ? "runs" : name;
  screen?.close();
  main.replaceChildren();
  document.title = `${SECTIONS[section] ?? "Not found"} · trainready studio`;
  drawSide(section);
  screen = new Screen(main);
  screen.show((VIEWS.get(name) ?? nowhere)(screen, new URLSearchParams(query)));
}

takeToken();
document.getElementById("skip").onclick = () => main.focus();
addEventListener("hashchange", () => {
  open();
  scrollTo(0, 0);
  main.focus({ preventScroll: true });
});
// A file that is dropped beside its target would replace the page.
for (const type of ["dragover", "drop"]) {
  addEventListener(
    type,
    (event) => event.dataTransfer.types.includes("Files") && event.preventDefault(),
  );
}
open();
