// The report of `eval`: the metrics of both models, their answers, and rows that were trained on.

import { badge, collapsible, note, table, warningNotes } from "../lib/components.js";
import { h } from "../lib/dom.js";
import {
  baseName,
  capitalize,
  decimal,
  escapeControls,
  integer,
  joinPresent,
  plural,
} from "../lib/format.js";

const TONES = { better: "good", worse: "bad" };
const SHOWN_OVERLAP = 10;

const signed = (value) => `${value > 0 ? "+" : ""}${decimal(value)}`;
const percent = (fraction) => `${Math.round(fraction * 100)}%`;

function metricTable(report, otherName) {
  const rows = Object.entries(report.difference).map(([name, { value, low, high, verdict }]) =>
    h(
      "tr",
      h("td", h("div", capitalize(name)), badge(verdict, TONES[verdict])),
      h("td.number", decimal(report.base[name])),
      h("td.number", decimal(report.tuned[name])),
      h("td", signed(value), low !== null && h("small", `${signed(low)} to ${signed(high)}`)),
    ),
  );
  const difference = ["Difference", h("small", `${percent(report.confidence)} interval`)];
  return table("Metrics", ["Metric", otherName, "This run", difference], rows);
}

function overlapNote(overlap) {
  const rows = [...new Map(overlap.map((row) => [row.where, row])).values()]; // once for all stages
  if (rows.length === 0) return null;
  const items = rows.slice(0, SHOWN_OVERLAP).map(({ where, same, trained_as: place, stage }) => {
    const relation = same === "row" ? "is" : "has the prompt of";
    return h("li", `${where} ${relation} ${place} (${baseName(stage)})`);
  });
  const more = rows.length > SHOWN_OVERLAP && h("li", `and ${rows.length - SHOWN_OVERLAP} more`);
  const count = integer(rows.length);
  return [
    note(`The training data also had ${count} of these rows, so the gain may be overstated.`),
    collapsible("Which rows", h("ul.muted", items, more)),
  ];
}

function answerPair({ where, prompt, images, expected, base, tuned }, otherName) {
  const passage = (title, text) =>
    h("div", h("small", title), h("p.pre-wrap", escapeControls(text) || "–"));
  return h(
    "li",
    passage(where, prompt),
    images?.length > 0 && passage("Images", images.join("\n")),
    expected !== null && passage("Expected", expected),
    h("div.answer-pair", passage(otherName, base), passage("This run", tuned)),
  );
}

export function evalReport({ result: report, data, against }) {
  const otherName = against ? baseName(against) : "Base model";
  const size = joinPresent([
    plural(report.rows, "row"),
    report.tokens && plural(report.tokens, "scored token"),
  ]);
  const improved = report.pairs_improved;
  const pairs = `In ${percent(improved)} of the pairs, the chosen answer has gained on the rejected one.`;
  const answers = report.samples.map((sample) => answerPair(sample, otherName));
  return [
    h("p", h("b", { title: data }, baseName(data)), " ", h("span.muted", size)),
    metricTable(report, otherName),
    improved !== null && h("p", pairs),
    overlapNote(report.overlap),
    warningNotes(report.warnings),
    answers.length > 0 && collapsible("Answers side by side", h("ul.divided-list", answers)),
  ];
}
