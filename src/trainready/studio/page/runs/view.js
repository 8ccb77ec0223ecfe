// The Runs view: a table of all runs, and a chart that compares the losses of the selected ones.

import { get } from "../lib/api.js";
import { chart } from "../lib/chart.js";
import {
  checkbox,
  emptyState,
  loading,
  pageHeader,
  primaryLink,
  table,
  whenLoaded,
  withCode,
} from "../lib/components.js";
import { h } from "../lib/dom.js";
import { baseName, dateTime, decimal, integer, plural } from "../lib/format.js";
import { viewUrl } from "../lib/screen.js";
import { isLive, statusBadge } from "./status.js";

const COLOURS = [0, 1, 2, 3, 4, 5];
const SFT_METHODS = ["lora", "qlora", "full"];
const DEFAULT_SELECTION_SIZE = 3;
const COLUMNS = [h("span.visually-hidden", "Compare"), "Run", "Status", "Step", "Loss", "Started"];

// The user's own selection, once there is one. It survives a visit to another view.
let savedSelection = null;

function noRunsCard() {
  const text = "Runs that you start here, or with `trainready train`, appear in this list.";
  const trainLink = primaryLink("Train a model", "#/train");
  return h("section.card", emptyState("No runs yet", h("p", withCode(text)), trainLink));
}

/** Warns if the runs' methods have different loss functions. */
function mixedLossesNote(runs) {
  const losses = new Set(
    runs.map(({ method }) => (SFT_METHODS.includes(method) ? "SFT" : method?.toUpperCase())),
  );
  if (losses.size < 2) return null;
  return h(
    "p.muted",
    `These losses cannot be compared with each other: ${[...losses].join(", ")}.`,
  );
}

export function runsView(screen) {
  const selection = new Map(savedSelection); // the colour of each selected run, by its path
  const losses = new Map(); // `{step, points}` for each run, by its path
  const drawLosses = chart(screen, "Loss");
  const listing = screen.poll(loadRuns, ({ runs }) => (runs.some(isLive) ? 3 : 10));

  /** Deselects runs that are gone, and selects the newest if the user has not chosen any. */
  function updateSelection(runs) {
    for (const path of selection.keys()) {
      if (!runs.some((run) => run.path === path)) selection.delete(path);
    }
    if (!savedSelection && selection.size === 0) {
      runs
        .slice(0, DEFAULT_SELECTION_SIZE)
        .forEach((run, colour) => selection.set(run.path, colour));
    }
  }

  async function loadLoss({ path, step }) {
    if (losses.get(path)?.step === step) return;
    losses.set(path, { step, points: await get("run/loss", { path }) });
  }

  async function loadRuns() {
    const latest = await get("runs");
    const runsWithSteps = latest.runs.filter((run) => run.step);
    updateSelection(runsWithSteps);
    // Show the table now, without waiting for the curves.
    listing.value = latest;
    screen.redraw();
    await Promise.all(runsWithSteps.filter((run) => selection.has(run.path)).map(loadLoss));
    return latest;
  }

  function setSelected(path, isSelected) {
    if (isSelected) {
      const usedColours = [...selection.values()];
      const freeColour = COLOURS.find((colour) => !usedColours.includes(colour));
      selection.set(path, freeColour);
    } else {
      selection.delete(path);
    }
    savedSelection = selection;
    screen.drawNow();
    listing.refresh();
  }

  function row(run) {
    const isSelected = selection.has(run.path);
    const canSelect = run.step && selection.size < COLOURS.length;
    const selectBox = checkbox(isSelected, (checked) => setSelected(run.path, checked), {
      "aria-label": `Compare ${run.name}`,
      disabled: !isSelected && !canSelect,
      class: `colour-${selection.get(run.path) ?? 0}`,
    });
    const link = h("a", { href: viewUrl("run", { path: run.path }), title: run.path }, run.name);
    return h(
      "tr",
      { key: run.path },
      h("td", selectBox),
      h(
        "td.name",
        link,
        run.model &&
          h("small", `${baseName(run.model)} · ${[...run.after, run.method].join(" → ")}`),
      ),
      h("td", statusBadge(run)),
      h("td.number", run.steps ? `${integer(run.step)} of ${integer(run.steps)}` : "–"),
      h("td.number", decimal(run.loss)),
      h("td.number.muted", dateTime(run.created)),
    );
  }

  function comparison(runs) {
    const series = runs
      .filter(({ path }) => selection.has(path) && losses.get(path)?.points.length)
      .map(({ path, name }) => ({
        name,
        points: losses.get(path).points,
        colour: selection.get(path),
      }));
    if (series.length > 0)
      return [drawLosses(series), mixedLossesNote(runs.filter(({ path }) => selection.has(path)))];
    if (selection.size > 0 && listing.busy) return loading();
    return emptyState("Select runs to compare their losses");
  }

  function content({ runs, outside }) {
    const hidden = `Not shown: ${plural(outside, "run")} outside the folders that studio was given.`;
    const hiddenNote = outside > 0 && h("p.muted", hidden);
    if (runs.length === 0) return [noRunsCard(), hiddenNote];
    return [
      h("section.card.history", table("Runs", COLUMNS, runs.map(row))),
      h("section.card.tall", comparison(runs)),
      hiddenNote,
    ];
  }

  const newRunLink = h("a.button", { href: "#/train" }, "New run");
  return () => [
    pageHeader("Runs", "From this page and from the command line.", newRunLink),
    whenLoaded(listing, content),
  ];
}
