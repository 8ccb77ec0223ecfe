// The charts of one run. One that has no figures is left out.

import { chart } from "../lib/chart.js";
import { h } from "../lib/dom.js";
import { compact, memory } from "../lib/format.js";

export const memoryTitle = (run) =>
  run.plan && run.plan.device_name !== "CPU" ? "GPU memory" : "Memory";

const SMALL = {
  reward: ["Reward"],
  accuracy: ["Accuracy"],
  grad_norm: ["Gradient norm", { fromZero: true }],
  learning_rate: ["Learning rate", { fromZero: true }],
  tokens_per_second: ["Tokens a second", { fromZero: true, show: compact }],
  peak_memory_bytes: ["Memory", { fromZero: true, show: memory, unit: 2 ** 30 }],
};

export function curves(screen) {
  const loss = chart(screen, "Loss");
  const others = Object.entries(SMALL).map(([key, [name, options]]) => ({
    key,
    name,
    draw: chart(screen, name, options),
  }));

  return (run) => {
    const { curves: found, steps: lastStep } = run;
    const losses = [
      { name: found.validation_loss ? "Training" : "Loss", points: found.loss },
      { name: "Validation", points: found.validation_loss, colour: 1 },
    ].filter((each) => each.points);
    const small = ({ key, name, draw }) =>
      found[key] &&
      h(
        "section.card",
        draw([{ name, points: found[key] }], {
          lastStep,
          label: name === "Memory" ? memoryTitle(run) : name,
        }),
      );
    return (
      losses.length > 0 &&
      h("div.charts", h("section.card.tall", loss(losses, { lastStep })), others.map(small))
    );
  };
}
