// The pieces that every view is made of.

import { h } from "./dom.js";
import { capital } from "./format.js";
import { icon } from "./icons.js";

/** trainready's messages put commands and names between backticks. */
export const prose = (text) =>
  text.split(/`([^`]+)`/).map((piece, place) => (place % 2 ? h("code", piece) : piece));

export const heading = (title, lead, ...actions) =>
  h("header.heading", h("div", h("h1", title), lead && h("p.quiet", lead)), h("div.row", actions));

export const card = (title, ...content) => {
  const [name, ...aside] = [title].flat();
  return h(
    "section.card",
    { "aria-label": name },
    h("header", h("h2", name), h("div.row", aside)),
    content,
  );
};

export const badge = (text, tone = "") => h("span.badge", { class: tone }, text);
export const loading = (text = "Loading") => h("p.loading", { role: "status" }, `${text}…`);
export const empty = (title, ...rest) => h("div.empty", h("strong", title), rest);
export const note = (text, tone = "warning") => h("p.note", { class: tone }, prose(capital(text)));
export const folded = (title, ...content) =>
  h("details", h("summary", title), h("div.stack", content));
export const meter = (label, share) =>
  h("progress", { "aria-label": label, max: 1, value: Math.min(share || 0, 1) });

export const button = (text, onclick, props = {}) =>
  h("button", { type: "button", onclick: () => onclick(), ...props }, text);

export const removeButton = (label, onclick) =>
  button(icon("remove"), onclick, { class: "plain square", "aria-label": label, title: label });

export function problem(error, retry) {
  return (
    error &&
    h(
      "div.note.bad",
      { role: "alert" },
      h("strong", prose(capital(error.message))),
      error.details && h("pre", error.details),
      error.hint &&
        h(
          "p",
          error.hint.startsWith("trainready ") ? h("code", error.hint) : prose(capital(error.hint)),
        ),
      retry && button("Try again", retry),
    )
  );
}

/** Something from `screen.watch`. What was last known stays beneath an error. */
export const shown = (watched, draw, waiting = undefined) => [
  problem(watched.error, watched.again),
  watched.value !== undefined ? draw(watched.value) : !watched.error && loading(waiting),
];

export const facts = (rows) =>
  h(
    "dl.facts",
    rows.filter((row) => row?.[1]).map(([name, value]) => [h("dt", name), h("dd", value)]),
  );

export const figures = (rows) =>
  h(
    "dl.figures",
    rows.map(([name, value]) => h("div", h("dt", name), h("dd", value))),
  );

export const table = (label, titles, rows) =>
  h(
    "div.scrolls",
    h(
      "table",
      { "aria-label": label },
      h(
        "thead",
        h(
          "tr",
          titles.map((title) => h("th", title)),
        ),
      ),
      h("tbody", rows),
    ),
  );

export const field = (label, control, help = "") =>
  h("label.field", h("span", label), control, help && h("small", help));

/** `choices` are pairs of a value and its title. */
export const select = (choices, value, changed, props = {}) =>
  h(
    "select",
    { value, onchange: (event) => changed(event.target.value), ...props },
    choices.map(([each, title]) => h("option", { value: each }, title)),
  );

export const input = (value, changed, props = {}) =>
  h("input", {
    value,
    oninput: (event) => changed(event.target.value),
    spellcheck: "false",
    autocomplete: "off",
    autocapitalize: "off",
    ...props,
  });

export const checkbox = (checked, changed, props = {}) =>
  h("input", {
    type: "checkbox",
    checked,
    onchange: (event) => changed(event.target.checked),
    ...props,
  });

export function codeBlock(label, ...content) {
  return h(
    "div.code",
    h("div.bar", h("span", label), h("button.plain", { type: "button", onclick: copy }, "Copy")),
    h("pre", { tabindex: 0 }, content),
  );
}

async function copy({ target }) {
  const code = target.closest(".code").querySelector("pre");
  try {
    await navigator.clipboard.writeText(code.textContent);
    target.firstChild.data = "Copied";
    setTimeout(() => (target.firstChild.data = "Copy"), 1500);
  } catch {
    getSelection().selectAllChildren(code); // plain HTTP from another machine has no clipboard
  }
}

/** A command that runs apart from the page: its last lines, or how it failed. */
export const progress = (job, doing) => [
  job.running && [
    loading(job.stopping ? "Stopping" : doing),
    job.lines.length > 0 && h("pre.log", job.lines.slice(-6).join("\n")),
  ],
  problem(job.error),
];
