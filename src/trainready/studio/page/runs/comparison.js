// The comparison of the selected runs: their losses, and the settings in which they differ.

import { get } from "../lib/api.js";
import { chart } from "../lib/chart.js";
import { card, emptyState, errorBox, loading, table } from "../lib/components.js";
import { h } from "../lib/dom.js";
import { optionLabel } from "../train/messages.js";
import { optionValue } from "./settings.js";

const SFT_METHODS = ["lora", "qlora", "full"];

/** Warns if the runs' methods have different loss functions. */
function mixedLossesNote(runs) {
  const losses = new Set(
    runs.map(({ method }) => (SFT_METHODS.includes(method) ? "SFT" : method?.toUpperCase())),
  );
  if (losses.size < 2) return null;
  const names = [...losses].join(", ");
  return h("p.muted", `These losses cannot be compared with each other: ${names}.`);
}

function differencesCard(runs) {
  const names = new Set(runs.flatMap(({ options }) => options.map(({ name }) => name)));
  names.delete("output");
  const rows = [...names].map((name) => {
    const options = runs.map((run) => run.options.find((option) => option.name === name));
    const usedValues = new Set(options.filter(Boolean).map(optionValue));
    const isGiven = options.some((option) => option && !option.is_default);
    const differs = usedValues.size > 1 || options.includes(undefined);
    if (!isGiven || !differs) return null;
    const cells = options.map((option) => h("td.pre-wrap", option ? optionValue(option) : "–"));
    return h("tr", h("th", { scope: "row" }, optionLabel(name)), cells);
  });
  const titles = runs.map(({ label, colour }) =>
    h("span.legend-item", { class: `colour-${colour}` }, h("i"), label),
  );
  const content = rows.some(Boolean)
    ? h("div.differences", table("Differences", ["Setting", ...titles], rows))
    : h("p.muted", "These runs have the same settings.");
  return card("Settings that differ", content);
}

/** Returns a function that draws the comparison of some runs of the listing, each with its `colour`. */
export function comparison(screen) {
  const drawLosses = chart(screen, "Loss");
  const loaded = new Map(); // `{version, attempt, points, options, error}` for each run, by its path

  async function load({ path, attempt, step }) {
    const version = `${attempt} ${step}`;
    const previous = loaded.get(path);
    if (previous?.version === version) return;
    // While a run trains, its last curve stays until the next one arrives.
    const entry = { ...(previous?.attempt === attempt && previous), version, attempt, error: null };
    loaded.set(path, entry);
    try {
      const requests = [get("run/loss", { path }), entry.options ?? get("run/settings", { path })];
      [entry.points, entry.options] = await Promise.all(requests);
    } catch (error) {
      entry.error = error;
    }
    screen.redraw();
  }

  function tryAgain() {
    loaded.clear();
    screen.redraw();
  }

  return (selectedRuns) => {
    selectedRuns.forEach(load);
    const runs = selectedRuns.map((run) => ({ ...run, ...loaded.get(run.path) }));
    const ready = runs.filter((run) => run.points?.length);
    const error = runs.find((run) => run.error)?.error;
    const series = ready.map(({ label, points, colour }) => ({ name: label, points, colour }));
    const isLoading = runs.some((run) => !run.points && !run.error);
    const placeholder = isLoading ? loading() : emptyState("Select runs to compare their losses");
    return [
      errorBox(error, tryAgain),
      h(
        "section.card.tall",
        series.length > 0 ? [drawLosses(series), mixedLossesNote(ready)] : placeholder,
      ),
      ready.length > 1 && differencesCard(ready),
    ];
  };
}
