// The canvas: a dialog that runs a web page from a model's answer. canvas.html is its sandbox.

import { button, loading, note } from "../lib/components.js";
import { h, render } from "../lib/dom.js";
import { escapeControls } from "../lib/format.js";
import { enforcesAllowlist } from "./canvas_check.js";

const PAGE_LANGUAGES = ["html", "htm", "svg"];
const PAGE_START = /^\s*<(!doctype html|html|svg)\b/i;
const LOCAL_STYLESHEET = /<link\b[^>]*\bhref=["'](?!https?:|\/\/)[^"']*\.css["']/i;
const LOCAL_SCRIPT = /<script\b[^>]*\bsrc=["'](?!https?:|\/\/)[^"']*\.js["']/i;
const NOTICE_LABELS = new Map([
  ["alert", "The page says"],
  ["error", "Script error"],
  ["blocked", "Blocked, because the canvas has no network"],
]);
const MAX_NOTICES = 5;
const MAX_NOTICE_LENGTH = 300;

const textOf = (node) => (typeof node === "string" ? node : node.slice(2).map(textOf).join(""));

function codeBlocks(node) {
  if (typeof node === "string") return [];
  const [tag, attributes, ...children] = node;
  if (tag !== "pre") return children.flatMap(codeBlocks);
  return [{ language: attributes.language.toLowerCase(), code: textOf(node) }];
}

/** Returns the web pages in a reply. Models often give a page's CSS and script as separate blocks. */
function pagesIn({ text, tree }) {
  if (PAGE_START.test(text)) return [text];
  const blocks = tree.flatMap(codeBlocks);
  const codeIn = (...languages) =>
    blocks
      .filter(({ language }) => languages.includes(language))
      .map(({ code }) => code)
      .join("\n");

  return blocks
    .filter(({ language, code }) => PAGE_LANGUAGES.includes(language) || PAGE_START.test(code))
    .map(({ code }) => {
      const style = LOCAL_STYLESHEET.test(code) ? `<style>${codeIn("css")}</style>` : "";
      const script = LOCAL_SCRIPT.test(code)
        ? `<script>${codeIn("js", "javascript")}</script>`
        : "";
      return code + style + script;
    });
}

function networkWarning(onAccept) {
  return h(
    "div.stack",
    note("This browser may not keep the page off the network, so the page has not been run."),
    h(
      "p",
      "Ordinary requests are blocked. But a page that is written to do so could still send its ",
      "contents, and what you type into it, through WebRTC or a connection hint. ",
      "Chrome and Edge block those from version 152.",
    ),
    h("div.row", button("Run it anyway", onAccept)),
  );
}

async function openCanvas(page) {
  const dialog = document.createElement("dialog");
  dialog.className = "canvas";
  dialog.ariaLabel = "Canvas";
  const listening = new AbortController();
  let notices = [];
  let isChecking = true;
  let runs = 0;

  function run() {
    notices = [];
    runs += 1;
    draw();
  }

  function draw() {
    const frame = h("iframe", {
      key: runs,
      title: "Canvas",
      // Without allow-same-origin, the page cannot read studio's token. Forms fire their events,
      // and the frame's policy keeps them from being sent.
      sandbox: "allow-scripts allow-forms",
      src: "chat/canvas.html",
      onload: ({ target }) => target.contentWindow.postMessage(page, "*"),
    });
    const header = h(
      "header",
      h(
        "div",
        h("h2", "Canvas"),
        h("small.muted", "A model wrote this page. Type no secrets here."),
      ),
      runs > 0 && button("Restart", run),
      button("Close", () => dialog.close()),
    );
    const items = notices.map((text) => h("li", text));
    const waiting = isChecking ? h("div.stack", loading()) : networkWarning(run);
    render(dialog, [header, runs > 0 ? frame : waiting, h("ul", { role: "status" }, items)]);
  }

  // The model's page can send anything, so only known kinds are shown, and only as short text.
  function onMessage({ source, data }) {
    const label = NOTICE_LABELS.get(data?.kind);
    if (source !== dialog.querySelector("iframe")?.contentWindow) return;
    if (!label || typeof data.text !== "string") return;
    const notice = `${label}: ${escapeControls(data.text.slice(0, MAX_NOTICE_LENGTH))}`;
    notices = [...notices.filter((each) => each !== notice), notice].slice(-MAX_NOTICES);
    draw();
  }

  const { signal } = listening;
  addEventListener("message", onMessage, { signal });
  addEventListener("hashchange", () => dialog.close(), { signal });
  dialog.onclose = () => {
    listening.abort();
    dialog.remove();
  };
  draw();
  document.body.append(dialog);
  dialog.showModal();

  const isOffline = await enforcesAllowlist();
  isChecking = false;
  if (isOffline) run();
  else draw();
}

/** Draws a button for each web page in a finished reply. A page runs only when its button is pressed. */
export function canvasButtons(reply) {
  const pages = pagesIn(reply);
  const buttons = pages.map((page, index) => {
    const label = pages.length > 1 ? `Open page ${index + 1} in the canvas` : "Open in the canvas";
    return button(label, () => openCanvas(page));
  });
  return pages.length > 0 && h("div.row", buttons);
}
