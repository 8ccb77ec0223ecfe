// The charts of one run. A metric that the run does not have gets no chart.

import { chart } from "../lib/chart.js";
import { h } from "../lib/dom.js";
import { compact, memorySize, memoryUnit } from "../lib/format.js";

const SMALL_CHARTS = [
  { metric: "reward", name: "Reward" },
  { metric: "accuracy", name: "Accuracy" },
  { metric: "margin", name: "Margin" },
  { metric: "kl", name: "KL divergence" },
  { metric: "sft_loss", name: "SFT term" },
  { metric: "grad_norm", name: "Gradient norm", fromZero: true },
  { metric: "learning_rate", name: "Learning rate", fromZero: true },
  { metric: "tokens_per_second", name: "Tokens per second", fromZero: true, format: compact },
  {
    metric: "peak_memory_bytes",
    name: "Memory",
    fromZero: true,
    format: memorySize,
    unitFor: memoryUnit,
  },
];

export const memoryTitle = (run) =>
  run.plan && run.plan.device_name !== "CPU" ? "VRAM" : "Memory";

function smallChart(screen, { metric, name, ...options }) {
  const draw = chart(screen, name, options);
  return (run) => {
    const points = run.curves[metric];
    if (!points) return null;
    const label = metric === "peak_memory_bytes" ? memoryTitle(run) : name;
    return h("section.card", draw([{ name, points }], { lastStep: run.steps, label }));
  };
}

/** Returns a function that draws a run's charts. */
export function runCharts(screen) {
  const drawLoss = chart(screen, "Loss");
  const smallCharts = SMALL_CHARTS.map((spec) => smallChart(screen, spec));

  return (run) => {
    const { loss, validation_loss: validationLoss } = run.curves;
    const series = [
      { name: validationLoss ? "Training" : "Loss", points: loss },
      { name: "Validation", points: validationLoss, colour: 1 },
    ].filter(({ points }) => points);
    if (series.length === 0) return null;
    return h(
      "div.charts",
      h("section.card.tall", drawLoss(series, { lastStep: run.steps })),
      smallCharts.map((draw) => draw(run)),
    );
  };
}
