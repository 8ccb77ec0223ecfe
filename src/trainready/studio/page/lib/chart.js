// Curves over steps, as SVG. A point is [step, mean, least, greatest]; the server sends a few hundred at most.

import { h } from "./dom.js";
import { compact, figure, whole } from "./format.js";

const SIZE = 1000;
const KEYS = {
  ArrowLeft: -1,
  ArrowRight: 1,
  PageUp: -20,
  PageDown: 20,
  Home: -Infinity,
  End: Infinity,
};

/** Round values that enclose the range. */
function ticks(low, high, { unit = 1, least = 0 } = {}) {
  const margin = high - low > Math.abs(high) * 1e-3 ? 0 : Math.abs(high) * 0.1 || 1;
  const [from, to] = [(low - margin) / unit, (high + margin) / unit];
  const rough = Math.max((to - from) / 4, least);
  const power = 10 ** Math.floor(Math.log10(rough));
  const stride = power * [1, 2, 5, 10].find((each) => each * power >= rough * 0.999);
  const first = Math.floor(from / stride);
  return Array.from(
    { length: Math.ceil(to / stride) - first + 1 },
    (_, place) => (first + place) * stride * unit,
  );
}

const nearest = (points, step) =>
  points.reduce((best, each) =>
    Math.abs(each[0] - step) < Math.abs(best[0] - step) ? each : best,
  );
const percent = (share) => `${(share * 100).toFixed(2)}%`;

function marks({ points, colour = 0 }, across, up) {
  const at = (point, value) =>
    `${(across(point[0]) * SIZE).toFixed(1)},${(up(point[value]) * SIZE).toFixed(1)}`;
  const line = (list, value) => list.map((point) => at(point, value)).join(" ");
  const isMerged = points.some((point) => point[2] !== point[3]);
  return h(
    "g",
    { class: `colour-${colour}` },
    isMerged && h("path.spread", { d: `M${line(points, 3)} ${line([...points].reverse(), 2)}z` }),
    h("path.curve", { class: points.length === 1 && "dot", d: `M${line(points, 1)}h0` }),
  );
}

/** Gives a function that draws `series`, each `{name, points, colour}`. The pointer and the arrow keys read values off. */
export function chart(screen, title, { show = figure, unit = 1, fromZero = false } = {}) {
  let cursor = null;
  const point = (step) => {
    cursor = step;
    screen.redraw();
  };
  return (series, { lastStep = 0, label = title } = {}) => {
    const all = series.flatMap((each) => each.points);
    const width = Math.max(lastStep ?? 0, 1, ...all.map((each) => each[0]));
    const rows = ticks(
      Math.min(...all.map((each) => each[2]), fromZero ? 0 : Infinity),
      Math.max(...all.map((each) => each[3])),
      { unit },
    );
    const across = (step) => step / width;
    const up = (value) => (rows.at(-1) - value) / (rows.at(-1) - rows[0]);
    const steps = () => [...new Set(all.map((each) => each[0]))].sort((a, b) => a - b);
    const read = series.map((each) =>
      cursor === null ? each.points.at(-1) : nearest(each.points, cursor),
    );

    const onpointermove = ({ clientX, currentTarget }) => {
      const box = currentTarget.getBoundingClientRect();
      point(nearest(all, ((clientX - box.left) / box.width) * width)[0]);
    };
    const onkeydown = (event) => {
      if (!(event.key in KEYS)) return;
      event.preventDefault();
      const list = steps();
      const place =
        (list.includes(cursor) ? list.indexOf(cursor) : list.length - 1) + KEYS[event.key];
      point(list[Math.max(0, Math.min(list.length - 1, place))]);
    };
    const leave = () => point(null);
    const summary = series.map(
      ({ name, points }) => `${name} from ${show(points[0][1])} to ${show(points.at(-1)[1])}`,
    );

    return h(
      "figure.chart",
      { "aria-label": label },
      h(
        "figcaption",
        h("h2", label),
        read.some((each) => each[2] !== each[3]) && h("span.quiet", "mean"),
        cursor !== null && h("span.quiet", `step ${whole(cursor)}`),
        series.map(({ name, colour = 0 }, place) =>
          h(
            "span.key",
            { class: `colour-${colour}` },
            name !== title && [h("i"), h("span", name)],
            h("b", show(read[place][1])),
          ),
        ),
      ),
      h(
        "div.plot",
        h(
          "svg",
          {
            role: "img",
            "aria-label": summary.join("; "),
            tabindex: 0,
            onpointermove,
            onkeydown,
            onpointerleave: leave,
            onblur: leave,
          },
          h(
            "g",
            rows.map((value) => [
              h("line.rule", { x2: "100%", y1: percent(up(value)), y2: percent(up(value)) }),
              h("text.row-label", { x: -8, y: percent(up(value)) }, show(value)),
            ]),
          ),
          h(
            "g",
            ticks(0, width, { least: 1 })
              .filter((step) => step <= width)
              .map((step) =>
                h(
                  "text.step-label",
                  { x: percent(across(step)), y: "100%", dy: 18 },
                  compact(step),
                ),
              ),
          ),
          h(
            "svg",
            { viewBox: `0 0 ${SIZE} ${SIZE}`, preserveAspectRatio: "none" },
            series.map((each) => marks(each, across, up)),
          ),
          cursor !== null && [
            h("line.cursor", {
              x1: percent(across(cursor)),
              x2: percent(across(cursor)),
              y2: "100%",
            }),
            read.map(([step, value], place) =>
              h("circle", {
                class: `colour-${series[place].colour ?? 0}`,
                r: 4,
                cx: percent(across(step)),
                cy: percent(up(value)),
              }),
            ),
          ],
        ),
      ),
    );
  };
}
