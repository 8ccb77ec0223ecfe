// A source's first rows. Above each column is a control that gives it a role.

import { field, select, withCode } from "../lib/components.js";
import { h } from "../lib/dom.js";
import { escapeControls } from "../lib/format.js";
import { roleLabel } from "./messages.js";
import { chosenRole, withRole } from "./values.js";

const ROLE_HELP = {
  messages: "a whole conversation",
  prompt: "what the user asks",
  completion: "the answer to learn",
  chosen: "the better answer",
  rejected: "the worse answer",
  text: "raw text",
  input: "added to the prompt",
  image: "a picture, or its path",
  label: "whether the answer is good",
};

function roleChoices(roles, table, column, chosen) {
  // Until the table is read again, `role` may still be one that the user has just taken away.
  const wasChosen = Object.keys(column.entries).length > 0;
  let automatic = table.problem ? "Choose a role" : "No role";
  if (column.role) automatic = `${roleLabel(column.role)} (auto)`;
  if (chosen || wasChosen) automatic = "Automatic";
  const titled = roles.map((role) => {
    const help = role !== chosen && ROLE_HELP[role];
    return [role, help ? `${roleLabel(role)}: ${help}` : roleLabel(role)];
  });
  return [["", automatic], ...titled];
}

function cell({ text, pictures }) {
  const thumbnails = pictures.map((src) => h("img", { src, alt: "Picture" }));
  return h("div.cell", thumbnails, h("span.cell-text", escapeControls(text)));
}

function grid(table, form) {
  const { values, roles, setValues } = form;
  const tone = (column) => {
    const role = chosenRole(values, column) || column.role;
    if (role === "ignore") return "ignored";
    return role && "used";
  };
  const headings = table.columns.map((column) => {
    const chosen = chosenRole(values, column);
    const onChange = (role) => setValues(withRole(values, table, column, role));
    const control = select(roleChoices(roles, table, column, chosen), chosen, onChange, {
      name: "columns",
      "aria-label": `Role of ${column.name}`,
      disabled: !column.key,
    });
    const name = h("span.cell-text", { title: column.name }, escapeControls(column.name));
    return h("th", { class: tone(column), scope: "col" }, h("label", name, control));
  });
  // A click anywhere in a column opens its list of roles.
  const onclick = ({ target }) => {
    const clicked = target.closest("td");
    if (!clicked || !getSelection().isCollapsed) return;
    const control = clicked.closest("table").querySelectorAll("select")[clicked.cellIndex];
    control.focus();
    if (!control.disabled) control.showPicker?.();
  };
  const rows = table.rows.map((row) => {
    const cells = row.map((each, at) => h("td", { class: tone(table.columns[at]) }, cell(each)));
    return h("tr", cells);
  });
  return h(
    "div.scrollable.data-table",
    h(
      "table",
      { "aria-label": `First rows of ${table.name}` },
      h("thead", h("tr", headings)),
      h("tbody", { onclick }, rows),
    ),
  );
}

function sheetField({ sheets }, { values, setValues }) {
  const subset = values.subset ?? "";
  if (sheets.length < (subset ? 1 : 2)) return null;
  const titles = subset && !sheets.includes(subset) ? [subset, ...sheets] : sheets;
  const choices = [["", "All sheets"], ...titles.map((title) => [title, title])];
  const onChange = (title) => setValues({ ...values, subset: title, columns: "" });
  return field("Sheet", select(choices, subset, onChange));
}

/** Draws a table from the server. Raw text has no columns, and its start is shown instead. */
export function tablePreview(table, form) {
  const hasColumns = table.columns.length > 0;
  const text = !hasColumns && table.rows[0]?.[0].text;
  return [
    sheetField(table, form),
    hasColumns &&
      h(
        "small",
        h("b", "Columns"),
        withCode(` of ${table.name} (${table.columns.length}). Click one to say what it holds.`),
      ),
    hasColumns && grid(table, form),
    text && h("div.sample", h("small", `${table.name}: raw text`), h("pre", escapeControls(text))),
  ];
}
