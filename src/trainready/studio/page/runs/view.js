// The Runs view: a table of all runs, and a comparison of the selected ones.

import { get } from "../lib/api.js";
import {
  button,
  checkbox,
  emptyState,
  input,
  pageHeader,
  primaryLink,
  table,
  whenLoaded,
  withCode,
} from "../lib/components.js";
import { h } from "../lib/dom.js";
import { baseName, dateTime, decimal, integer, joinPresent, plural } from "../lib/format.js";
import { viewUrl } from "../lib/screen.js";
import { comparison } from "./comparison.js";
import { MAX_SELECTED, selectionAmong, setSelected } from "./selection.js";
import { isLive, statusBadge, statusLabel } from "./status.js";

const COLUMNS = [h("span.visually-hidden", "Compare"), "Run", "Status", "Step", "Loss", "Started"];
const SEARCH_FROM_RUNS = 8;
const ROWS_AT_A_TIME = 50; // the table is drawn again at each move of the chart's cursor

const lineage = (run) => [...run.after, run.method].join(" → ");

function matches(run, search) {
  const text = joinPresent([run.label, run.model, lineage(run), statusLabel(run)]).toLowerCase();
  const words = search.toLowerCase().split(/\s+/);
  return words.every((word) => text.includes(word));
}

function noRunsCard() {
  const text = "Runs that you start here, or with `trainready train`, appear in this list.";
  const trainLink = primaryLink("Train a model", "#/train");
  return h("section.card", emptyState("No runs yet", h("p", withCode(text)), trainLink));
}

export function runsView(screen) {
  let search = "";
  let maxRows = ROWS_AT_A_TIME;
  const drawComparison = comparison(screen);
  const listing = screen.poll(
    () => get("runs"),
    ({ runs }) => (runs.some(isLive) ? 3 : 10),
  );

  function row(run, selection) {
    const isSelected = selection.has(run.path);
    const canSelect = run.step && selection.size < MAX_SELECTED;
    const onChange = (checked) => {
      setSelected(selection, run.path, checked);
      screen.drawNow();
    };
    const selectBox = checkbox(isSelected, onChange, {
      "aria-label": `Compare ${run.label}`,
      disabled: !isSelected && !canSelect,
      class: `colour-${selection.get(run.path) ?? 0}`,
    });
    const link = h("a", { href: viewUrl("run", { path: run.path }), title: run.path }, run.label);
    return h(
      "tr",
      { key: run.path },
      h("td", selectBox),
      h("td.name", link, run.model && h("small", `${baseName(run.model)} · ${lineage(run)}`)),
      h("td", statusBadge(run)),
      h("td.number", run.steps ? `${integer(run.step)} of ${integer(run.steps)}` : "–"),
      h("td.number", decimal(run.loss)),
      h("td.number.muted", dateTime(run.created)),
    );
  }

  function setSearch(text) {
    search = text;
    maxRows = ROWS_AT_A_TIME;
    screen.drawNow();
  }

  function showMore() {
    maxRows += ROWS_AT_A_TIME;
    screen.drawNow();
  }

  function tableCard(runs, selection) {
    const found = runs.filter((run) => matches(run, search));
    // A selected run is shown however old it is, so that it can be deselected.
    const shown = found.filter((run, index) => index < maxRows || selection.has(run.path));
    const searchField = input(search, setSearch, {
      type: "search",
      "aria-label": "Search the runs",
      placeholder: "Search by name, model, method or status",
    });
    const count = `${integer(shown.length)} of ${plural(found.length, "run")}`;
    const rows = shown.map((run) => row(run, selection));
    return h(
      "section.card.history",
      (runs.length >= SEARCH_FROM_RUNS || search) && searchField,
      found.length > 0 ? table("Runs", COLUMNS, rows) : emptyState("No run matches"),
      shown.length < found.length &&
        h("div.row", button("Show more", showMore), h("span.muted", count)),
    );
  }

  function content({ runs, outside }) {
    const hidden = `Not shown: ${plural(outside, "run")} outside the folders that studio was given.`;
    const hiddenNote = outside > 0 && h("p.muted", hidden);
    if (runs.length === 0) return [noRunsCard(), hiddenNote];
    const selection = selectionAmong(runs);
    const selectedRuns = runs
      .filter(({ path }) => selection.has(path))
      .map((run) => ({ ...run, colour: selection.get(run.path) }));
    return [tableCard(runs, selection), drawComparison(selectedRuns), hiddenNote];
  }

  const newRunLink = h("a.button", { href: "#/train" }, "New run");
  return () => [
    pageHeader("Runs", "From this page and from the command line.", newRunLink),
    whenLoaded(listing, content),
  ];
}
