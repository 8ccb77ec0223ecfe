// Runs: the history, and the chosen runs' losses side by side.

import { get } from "../lib/api.js";
import { chart } from "../lib/chart.js";
import { h } from "../lib/dom.js";
import { baseName, figure, moment, some, whole } from "../lib/format.js";
import { checkbox, empty, heading, loading, prose, shown, table } from "../lib/parts.js";
import { address } from "../lib/screen.js";
import { isLive, statusBadge } from "./status.js";

const COLOURS = [0, 1, 2, 3, 4, 5];
const AT_FIRST = 3;
let chosen = null; // each run's colour, by its path

export function runs(screen) {
  const compared = new Map(chosen);
  const losses = new Map();
  const plot = chart(screen, "Loss");

  async function fetchLoss({ path, step }) {
    if (losses.get(path)?.step !== step)
      losses.set(path, { step, points: await get("run/loss", { path }) });
  }
  const listing = screen.watch(
    async () => {
      const now = await get("runs");
      const measured = now.runs.filter((run) => run.step);
      for (const path of compared.keys())
        if (!measured.some((run) => run.path === path)) compared.delete(path);
      if (!chosen && !compared.size)
        measured.slice(0, AT_FIRST).forEach((run, colour) => compared.set(run.path, colour));
      listing.value = now; // the list does not wait for the curves
      screen.redraw();
      await Promise.all(measured.filter((run) => compared.has(run.path)).map(fetchLoss));
      return now;
    },
    (now) => (now.runs.some(isLive) ? 3 : 10),
  );

  function toggle(path, isOn) {
    if (isOn)
      compared.set(
        path,
        COLOURS.find((colour) => ![...compared.values()].includes(colour)),
      );
    else compared.delete(path);
    chosen = compared;
    screen.drawNow();
    listing.again();
  }

  function row(run) {
    const isOn = compared.has(run.path);
    const disabled = !isOn && (!run.step || compared.size === COLOURS.length);
    return h(
      "tr",
      { key: run.path },
      h(
        "td",
        checkbox(isOn, (on) => toggle(run.path, on), {
          "aria-label": `Compare ${run.name}`,
          disabled,
          class: `colour-${compared.get(run.path) ?? 0}`,
        }),
      ),
      h(
        "td.name",
        h("a", { href: address("run", { path: run.path }), title: run.path }, run.name),
        run.model && h("small", `${baseName(run.model)} · ${run.method}`),
      ),
      h("td", statusBadge(run)),
      h("td.number", run.steps ? `${whole(run.step)} of ${whole(run.steps)}` : "–"),
      h("td.number", figure(run.loss)),
      h("td.number.quiet", moment(run.created)),
    );
  }

  function content({ runs: list, outside }) {
    const series = list
      .filter(({ path }) => compared.has(path) && losses.get(path)?.points.length)
      .map(({ path, name }) => ({
        name,
        points: losses.get(path).points,
        colour: compared.get(path),
      }));
    return [
      list.length
        ? h(
            "section.card.history",
            table(
              "Runs",
              [h("span.unseen", "Compare"), "Run", "Status", "Step", "Loss", "Started"],
              list.map(row),
            ),
          )
        : h(
            "section.card",
            empty(
              "No runs yet",
              h(
                "p",
                prose(
                  "Those that you start here, or with `trainready train`, appear in this list.",
                ),
              ),
              h("a.button.primary", { href: "#/train" }, "Train a model"),
            ),
          ),
      list.length > 0 &&
        h(
          "section.card.tall",
          series.length
            ? plot(series)
            : compared.size && listing.busy
              ? loading()
              : empty("Tick runs to see their losses side by side"),
        ),
      outside > 0 &&
        h(
          "p.quiet",
          `Not shown: ${some(outside, "run")} outside the folders that studio was given.`,
        ),
    ];
  }

  return () => [
    heading(
      "Runs",
      "From this page and from the command line.",
      h("a.button", { href: "#/train" }, "New run"),
    ),
    shown(listing, content),
  ];
}
