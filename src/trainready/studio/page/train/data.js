// The data picker: upload, choose from studio's folders, or type a path or Hub name. Each source is
// shown with its first rows.

import { get, post } from "../lib/api.js";
import {
  button,
  errorBox,
  input,
  loading,
  note,
  removeButton,
  whenLoaded,
} from "../lib/components.js";
import { h } from "../lib/dom.js";
import { joinPresent } from "../lib/format.js";
import { fieldError, invalidProps, reword } from "./messages.js";
import { TAB_ID } from "./preview.js";
import { tablePreview } from "./table.js";
import { dropZone } from "./uploads.js";
import { sourceRows, sourcesOf, withRows, withSources } from "./values.js";

let requestCount = 0; // requests may overtake each other, and the server serves the newest
const newRow = (path) => ({ path, weight: "" });

/** Returns `{draw, readRolesAgain}`. `currentStamp` identifies the sources' rows. */
export function dataPicker(screen, form, currentStamp) {
  const listing = screen.poll(() => get("data"));
  const downloads = []; // the Hub datasets that the user has asked to see
  const previews = screen.derive(
    () => (sourcesOf(form.values).length > 0 ? currentStamp() : null),
    () =>
      post("tables", { options: form.toSend(), downloads, tab: TAB_ID, number: ++requestCount }),
  );

  function setRows(rows) {
    form.setValues(withSources(form.values, rows, previews.value?.tables));
  }

  function add(paths) {
    const rows = sourceRows(form.values).filter(({ path }) => path.trim());
    const fresh = paths.filter((path) => !sourcesOf(form.values).includes(path));
    setRows([...rows, ...fresh.map(newRow)]);
  }

  /** Fills the row that waits for a source, or else replaces all of them. */
  function choose(paths) {
    if (sourceRows(form.values).at(-1).path.trim()) setRows(paths.map(newRow));
    else add(paths);
  }

  const drawDropZone = dropZone(screen, form.uploadLimits, async (paths) => {
    choose(paths);
    await listing.refresh();
  });

  const remove = screen.action(async ({ name, path }) => {
    const question = `Delete the uploaded copy of ${name}? A run that used it could not be resumed.`;
    if (!confirm(question)) return;
    await post("upload/delete", { name });
    setRows(sourceRows(form.values).filter((row) => row.path !== path));
    await listing.refresh();
  });

  function fileEntry(file, sources) {
    const isChosen = sources.includes(file.path);
    const place = file.uploaded ? "uploaded" : file.path !== file.name && file.path;
    const details = joinPresent([place, file.is_folder && "folder"]);
    const label = h("span", h("b", file.name), details && h("small", details));
    const addProps = { class: "plain", "aria-label": `Add ${file.name}` };
    return h(
      "li",
      button(label, () => choose([file.path]), { class: "choice", "aria-pressed": `${isChosen}` }),
      sources.length > 0 && !isChosen && button("Add", () => add([file.path]), addProps),
      file.uploaded && removeButton(`Delete ${file.name}`, () => remove.run(file)),
    );
  }

  function fileList(files) {
    if (files.length === 0) return null;
    const entries = files.map((file) => fileEntry(file, sourcesOf(form.values)));
    return h("ul.choices", { "aria-label": "Data files" }, entries);
  }

  /** Draws what is wrong or odd about a source, unless the form already shows that as an error. */
  function remarks(problem, notices = []) {
    const texts = notices.map((text) => reword(text, form.options));
    const message = problem && reword(problem.message, form.options);
    if (message && !Object.values(form.errors).some((error) => error.message === message)) {
      texts.push(joinPresent([message, reword(problem.hint, form.options)], "; "));
    }
    return texts.map((text) => note(text));
  }

  function download(source) {
    downloads.push(source);
    previews.restart();
  }

  function preview(source) {
    if (!source) return null;
    if (previews.error) {
      return [remarks(previews.error), h("div.row", button("Read it again", previews.restart))];
    }
    const { tables, problems, on_hub: onHub } = previews.value ?? {};
    if (tables && Object.hasOwn(tables, source)) {
      const table = tables[source];
      return [tablePreview(table, form), remarks(table.problem, table.notices)];
    }
    if (problems && Object.hasOwn(problems, source)) return remarks(problems[source]);
    if (!onHub?.includes(source)) return loading("Reading the first rows");
    return h(
      "div.row",
      button("Download and show its rows", () => download(source)),
      h("small", "No file has this name, so it is taken for a Hub dataset."),
    );
  }

  function sourceBlock({ path, weight }, index, rows) {
    const { errors, values, setValues } = form;
    const changed = (change) => rows.with(index, { path, weight, ...change });
    const isOneOfMany = rows.length > 1;
    const number = index > 0 ? ` ${index + 1}` : "";
    const pathInput = input(path, (text) => setRows(changed({ path: text })), {
      name: "data",
      "aria-label": `Data path${number}`,
      placeholder: index > 0 ? "Choose above, or type a path" : "Or a path, or a Hub dataset",
      ...invalidProps("data", !isOneOfMany && errors.data),
    });
    const setWeight = (text) => setValues(withRows(values, changed({ weight: text })));
    const weightInput = input(weight, setWeight, {
      name: "data_weights",
      class: "weight",
      "aria-label": `Weight of source ${index + 1}`,
      placeholder: "Weight",
      ...invalidProps("data_weights", errors.data_weights),
    });
    const removeRow = () => setRows(rows.toSpliced(index, 1));
    return h(
      "div.stack.source",
      h(
        "div.search-bar",
        pathInput,
        isOneOfMany && [weightInput, removeButton(`Remove source ${index + 1}`, removeRow)],
      ),
      preview(path.trim()),
    );
  }

  function footer(rows) {
    const { values, setValues } = form;
    const addRow = () => setValues(withRows(values, [...rows, newRow("")]));
    return [
      rows.length > 1 &&
        h("small", "Weights such as 3 and 1 set each source's share. Without them, its size does."),
      h(
        "div.row",
        rows.at(-1).path.trim() && button("Add another source", addRow),
        values.columns && button("Reset the roles", () => setValues({ ...values, columns: "" })),
      ),
    ];
  }

  function draw() {
    const rows = sourceRows(form.values);
    return [
      drawDropZone(),
      errorBox(remove.error),
      whenLoaded(listing, fileList),
      h("div.stack", rows.map(sourceBlock)),
      ["data", "columns", "data_weights"].map((name) => fieldError(form.errors[name])),
      footer(rows),
    ];
  }

  return { draw, readRolesAgain: previews.refresh };
}
