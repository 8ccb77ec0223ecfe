// The UI components that the views share.

import { COPIED_MILLISECONDS, copyText } from "./clipboard.js";
import { h } from "./dom.js";
import { capitalize } from "./format.js";
import { icon } from "./icons.js";

const LOG_LINES = 6;

// Text and layout

/** Keeps each flag of a command on one line. A browser would break it after any hyphen. */
function withWholeFlags(text) {
  const pieces = text.split(/(--[a-z][a-z\d-]{0,24})/);
  return pieces.map((piece, index) => (index % 2 ? h("span.flag", piece) : piece));
}

/** Turns the `backticks` in one of trainready's messages into <code> elements. */
export function withCode(text) {
  return text
    .split(/`([^`]+)`/)
    .map((piece, index) => (index % 2 ? h("code", withWholeFlags(piece)) : piece));
}

/** Formats one of trainready's messages, which start in lower case, as a sentence. */
export const sentence = (text) => withCode(capitalize(text));

export function pageHeader(title, subtitle, ...actions) {
  const titles = h("div", h("h1", title), subtitle && h("p.muted", subtitle));
  return h("header.heading", titles, h("div.row", actions));
}

/** Draws a titled card. `header` is the title, or an array of the title and controls beside it. */
export function card(header, ...content) {
  const [title, ...controls] = [header].flat();
  const top = h("header", h("h2", title), h("div.row", controls));
  return h("section.card", { "aria-label": title }, top, content);
}

export const badge = (text, tone = "") => h("span.badge", { class: tone }, text);
export const loading = (text = "Loading") => h("p.loading", { role: "status" }, `${text}…`);
export const emptyState = (title, ...content) => h("div.empty", h("strong", title), content);
export const note = (text, tone = "warning") => h("p.note", { class: tone }, sentence(text));
export const warningNotes = (texts = []) => texts.map((text) => note(text));

export function collapsible(title, ...content) {
  return h("details", h("summary", title), h("div.stack", content));
}

export function progressBar(label, fraction) {
  return h("progress", { "aria-label": label, max: 1, value: Math.min(fraction || 0, 1) });
}

/** Lists `[name, value]` rows, and skips those without a value. */
export function detailList(rows) {
  const present = rows.filter((row) => row?.[1]);
  const items = present.map(([name, value]) => [h("dt", name), h("dd", value)]);
  return h("dl.detail-list", items);
}

/** Shows `[name, value]` rows side by side, with the values in large type. */
export function metricTiles(rows) {
  const tiles = rows.map(([name, value]) => h("div", h("dt", name), h("dd", value)));
  return h("dl.metrics", tiles);
}

export function table(label, titles, rows) {
  const headings = titles.map((title) => h("th", title));
  const head = h("thead", h("tr", headings));
  return h("div.scrollable", h("table", { "aria-label": label }, head, h("tbody", rows)));
}

export function codeBlock(label, ...content) {
  const copyButton = h("button.plain", { type: "button", onclick: copyCode }, "Copy");
  const code = content.map((each) => (typeof each === "string" ? withWholeFlags(each) : each));
  const toolbar = h("div.bar", h("span", label), copyButton);
  return h("div.code", toolbar, h("pre", { tabindex: 0 }, code));
}

async function copyCode({ target }) {
  const code = target.closest(".code").querySelector("pre");
  if (await copyText(code.textContent)) {
    target.firstChild.data = "Copied";
    setTimeout(() => {
      target.firstChild.data = "Copy";
    }, COPIED_MILLISECONDS);
  } else {
    getSelection().selectAllChildren(code); // for the user to copy
  }
}

// Controls

/** Draws a button. It ignores a double click's second click, as Send may have become Stop by then. */
export function button(text, onPress, props = {}) {
  const onclick = (event) => {
    if (event.detail <= 1) onPress();
  };
  return h("button", { type: "button", onclick, ...props }, text);
}

export const primaryLink = (text, href) => h("a.button.primary", { href }, text);

export function removeButton(label, onclick) {
  const props = { class: "plain square", "aria-label": label, title: label };
  return button(icon("remove"), onclick, props);
}

export function field(label, control, help = "") {
  return h("label.field", h("span", label), control, help && h("small", help));
}

/** Draws a drop-down list. Each of `choices` is a `[value, title]` pair. */
export function select(choices, value, onChange, props = {}) {
  const options = choices.map(([choice, title]) => h("option", { value: choice }, title));
  const onchange = (event) => onChange(event.target.value);
  return h("select", { value, onchange, ...props }, options);
}

export function input(value, onChange, props = {}) {
  return h("input", {
    value,
    oninput: (event) => onChange(event.target.value),
    spellcheck: "false",
    autocomplete: "off",
    autocapitalize: "off",
    ...props,
  });
}

export function checkbox(checked, onChange, props = {}) {
  const onchange = (event) => onChange(event.target.checked);
  return h("input", { type: "checkbox", checked, onchange, ...props });
}

// Errors and pending work

/** Shows an error's message, details and hint. Shows nothing if there is no error. */
export function errorBox(error, retry) {
  if (!error) return null;
  const { message, details, hint } = error;
  const isCommand = hint?.startsWith("trainready ");
  return h(
    "div.note.bad",
    { role: "alert" },
    h("strong", sentence(message)),
    details && h("pre", details),
    hint && h("p", isCommand ? h("code", hint) : sentence(hint)),
    retry && button("Try again", retry),
  );
}

/** Draws a resource from `screen.poll` once it has loaded. Its last value stays below an error. */
export function whenLoaded(resource, draw, loadingText = undefined) {
  const { value, error, refresh } = resource;
  if (value === undefined) return [errorBox(error, refresh), !error && loading(loadingText)];
  return [errorBox(error, refresh), draw(value)];
}

/** Shows a background job's last lines of output while it runs, or its error if it failed. */
export function jobProgress(job, activity) {
  if (!job.running) return errorBox(job.error);
  return [
    loading(job.stopping ? "Stopping" : activity),
    job.lines.length > 0 && h("pre.log", job.lines.slice(-LOG_LINES).join("\n")),
    errorBox(job.error),
  ];
}
