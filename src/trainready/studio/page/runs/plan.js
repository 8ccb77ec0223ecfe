// A run's plan in a few lines, before it starts and after.

import { compact, figure, some, whole } from "../lib/format.js";
import { facts } from "../lib/parts.js";

export function planFacts(plan) {
  const { data } = plan;
  const flaws = [
    [data.truncated, "cut short"],
    [data.nothing_to_learn, "with nothing to learn"],
    [data.bad_rows, "unreadable"],
  ];
  return facts([
    [
      "Data",
      `${some(data.examples, "example")}, read as ${data.shape}${plan.validation_examples ? `; ${whole(plan.validation_examples)} to validate on` : ""}`,
    ],
    [
      "Rows",
      flaws
        .filter(([count]) => count)
        .map(([count, what]) => `${whole(count)} ${what}`)
        .join(", "),
    ],
    ["Tokens", `${whole(data.tokens)}, of which ${whole(data.trained_tokens)} are trained`],
    ["Steps", `${whole(plan.steps)}, or ${figure(Math.round(plan.epochs * 100) / 100)} × the data`],
    ["Parameters", `${compact(plan.trained_parameters)} trained of ${compact(plan.parameters)}`],
    [
      "Device",
      `${plan.device_name}, ${plan.precision}${plan.four_bit ? ", 4-bit weights" : ""}${plan.processes > 1 ? `, ${plan.processes} processes` : ""}`,
    ],
    ["Path", `${plan.path}: ${plan.path_reason}`],
  ]);
}
