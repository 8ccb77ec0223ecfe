// Line charts of metrics over training steps, as SVG.
// The server sends at most a few hundred points, so one point may summarise several steps.

import { h } from "./dom.js";
import { compact, decimal, integer } from "./format.js";

// A point is an array with these indexes.
const STEP = 0;
const MEAN = 1;
const MIN = 2;
const MAX = 3;

const VIEW_BOX_SIZE = 1000;
const CURSOR_MOVES = {
  ArrowLeft: -1,
  ArrowRight: 1,
  PageUp: -20,
  PageDown: 20,
  Home: -Infinity,
  End: Infinity,
};

const percent = (fraction) => `${(fraction * 100).toFixed(2)}%`;
const hasRange = (point) => point[MIN] !== point[MAX];
const colourClass = (series) => `colour-${series.colour ?? 0}`;

/** Returns about five evenly spaced round values that enclose the range. */
function ticks(low, high, { unit = 1, minSpacing = 0 } = {}) {
  const isFlat = high - low <= Math.abs(high) * 1e-3;
  const margin = isFlat ? Math.abs(high) * 0.1 || 1 : 0;
  const from = (low - margin) / unit;
  const to = (high + margin) / unit;

  const roughSpacing = Math.max((to - from) / 4, minSpacing);
  const power = 10 ** Math.floor(Math.log10(roughSpacing));
  const spacing = power * [1, 2, 5, 10].find((factor) => factor * power >= roughSpacing * 0.999);

  const first = Math.floor(from / spacing);
  const count = Math.ceil(to / spacing) - first + 1;
  return Array.from({ length: count }, (_, index) => (first + index) * spacing * unit);
}

function nearestPoint(points, step) {
  const distance = (point) => Math.abs(point[STEP] - step);
  return points.reduce((best, point) => (distance(point) < distance(best) ? point : best));
}

/** Returns a curve's point for the cursor, or null where the curve has not begun or has ended. */
function pointAt(points, step) {
  const isReached = step >= points[0][STEP] && step <= points.at(-1)[STEP];
  return isReached ? nearestPoint(points, step) : null;
}

/** Returns the axes' ticks, and functions `x` and `y` that map data to fractions of the plot. */
function makeAxes(points, { lastStep, unitFor, fromZero }) {
  const maxStep = Math.max(lastStep ?? 0, 1, ...points.map((point) => point[STEP]));
  const low = Math.min(...points.map((point) => point[MIN]), fromZero ? 0 : Infinity);
  const high = Math.max(...points.map((point) => point[MAX]));
  const yTicks = ticks(low, high, { unit: unitFor(high) });
  const top = yTicks.at(-1);
  return {
    maxStep,
    xTicks: ticks(0, maxStep, { minSpacing: 1 }).filter((step) => step <= maxStep),
    yTicks,
    x: (step) => step / maxStep,
    y: (value) => (top - value) / (top - yTicks[0]),
  };
}

function gridAndLabels(axes, format) {
  const rows = axes.yTicks.map((value) => {
    const y = percent(axes.y(value));
    return [
      h("line.grid-line", { x2: "100%", y1: y, y2: y }),
      h("text.y-label", { x: -8, y }, format(value)),
    ];
  });
  const columns = axes.xTicks.map((step) =>
    h("text.x-label", { x: percent(axes.x(step)), y: "100%", dy: 18 }, compact(step)),
  );
  return [h("g", rows), h("g", columns)];
}

/** Draws a series' mean as a line, and the range of each summarised point as a band around it. */
function curve(series, axes) {
  const { points } = series;
  const scaled = (fraction) => (fraction * VIEW_BOX_SIZE).toFixed(1);
  const path = (list, index) =>
    list.map((point) => `${scaled(axes.x(point[STEP]))},${scaled(axes.y(point[index]))}`).join(" ");
  const band = () => `M${path(points, MAX)} ${path([...points].reverse(), MIN)}z`;
  return h(
    "g",
    { class: colourClass(series) },
    points.some(hasRange) && h("path.range-band", { d: band() }),
    // The final `h0` makes a single point visible, as a line of zero length.
    h("path.curve", { class: points.length === 1 && "dot", d: `M${path(points, MEAN)}h0` }),
  );
}

function cursorMarks(step, readings, axes) {
  const x = percent(axes.x(step));
  const reached = readings.filter(({ point }) => point);
  const dots = reached.map(({ series, point }) =>
    h("circle", {
      class: colourClass(series),
      r: 4,
      cx: percent(axes.x(point[STEP])),
      cy: percent(axes.y(point[MEAN])),
    }),
  );
  return [h("line.cursor", { x1: x, x2: x, y2: "100%" }), dots];
}

/**
 * Returns a function that draws a list of series, each `{name, points, colour}`.
 * The legend shows the latest values, or those under a cursor that the pointer and arrow keys move.
 */
export function chart(
  screen,
  title,
  { format = decimal, unitFor = () => 1, fromZero = false } = {},
) {
  let cursor = null; // a step

  function moveCursor(step) {
    cursor = step;
    screen.redraw();
  }

  function cursorHandlers(points, axes) {
    return {
      onpointermove({ clientX, currentTarget }) {
        const box = currentTarget.getBoundingClientRect();
        const step = ((clientX - box.left) / box.width) * axes.maxStep;
        moveCursor(nearestPoint(points, step)[STEP]);
      },
      onkeydown(event) {
        if (!(event.key in CURSOR_MOVES)) return;
        event.preventDefault();
        const steps = [...new Set(points.map((point) => point[STEP]))].sort((a, b) => a - b);
        const last = steps.length - 1;
        const current = steps.includes(cursor) ? steps.indexOf(cursor) : last;
        moveCursor(steps[Math.max(0, Math.min(last, current + CURSOR_MOVES[event.key]))]);
      },
      onpointerleave: () => moveCursor(null),
      onblur: () => moveCursor(null),
    };
  }

  function caption(label, readings) {
    const step = cursor ?? Math.max(...readings.map(({ point }) => point[STEP]));
    const legend = readings.map(({ series, point }) =>
      h(
        "span.legend-item",
        { class: colourClass(series) },
        series.name !== title && [h("i"), h("span", series.name)],
        h("b", format(point?.[MEAN])),
        // A curve may have ended earlier than the others, or have a value only at some steps.
        point && point[STEP] !== step && h("small", `at step ${integer(point[STEP])}`),
      ),
    );
    return h(
      "figcaption",
      h("h2", label),
      readings.some(({ point }) => point && hasRange(point)) && h("span.muted", "mean"),
      cursor !== null && h("span.muted", `step ${integer(cursor)}`),
      legend,
    );
  }

  function describe({ name, points }) {
    return `${name} from ${format(points[0][MEAN])} to ${format(points.at(-1)[MEAN])}`;
  }

  return (allSeries, { lastStep = 0, label = title } = {}) => {
    const points = allSeries.flatMap((series) => series.points);
    const axes = makeAxes(points, { lastStep, unitFor, fromZero });
    const readings = allSeries.map((series) => ({
      series,
      point: cursor === null ? series.points.at(-1) : pointAt(series.points, cursor),
    }));

    // Only the curves are in a stretched view box, so that the text and dots keep their shape.
    const curves = h(
      "svg",
      { viewBox: `0 0 ${VIEW_BOX_SIZE} ${VIEW_BOX_SIZE}`, preserveAspectRatio: "none" },
      allSeries.map((series) => curve(series, axes)),
    );
    const summary = allSeries.map(describe).join("; ");
    const plot = h(
      "svg",
      { role: "img", "aria-label": summary, tabindex: 0, ...cursorHandlers(points, axes) },
      gridAndLabels(axes, format),
      curves,
      cursor !== null && cursorMarks(cursor, readings, axes),
    );
    return h(
      "figure.chart",
      { "aria-label": label },
      caption(label, readings),
      h("div.plot", plot),
    );
  };
}
