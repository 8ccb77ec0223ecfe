// A summary of a training plan, for both a dry run and a real run.

import { detailList } from "../lib/components.js";
import { compact, decimal, integer, joinPresent, plural } from "../lib/format.js";

function dataSummary({ data, validation_examples: validationExamples }) {
  const training = `${plural(data.examples, "example")}, read as ${data.shape}`;
  if (!validationExamples) return training;
  return `${training}; ${integer(validationExamples)} for validation`;
}

function rowProblems(data) {
  const problems = [
    data.truncated && `${integer(data.truncated)} truncated`,
    data.nothing_to_learn && `${integer(data.nothing_to_learn)} with no trained tokens`,
    data.bad_rows && `${integer(data.bad_rows)} unreadable`,
  ];
  return joinPresent(problems, ", ");
}

function deviceSummary(plan) {
  const parts = [
    plan.device_name,
    plan.precision,
    plan.four_bit && "4-bit weights",
    plan.processes > 1 && `${plan.processes} processes`,
  ];
  return joinPresent(parts, ", ");
}

export function planSummary(plan) {
  const { data } = plan;
  return detailList([
    ["Continues", plan.stages?.map(({ folder }) => folder).join(", then ")],
    ["Data", dataSummary(plan)],
    ["Rows", rowProblems(data)],
    ["Images", data.images && `${integer(data.images)}, at up to ${data.image_size} px`],
    ["Tokens", `${integer(data.tokens)}, of which ${integer(data.trained_tokens)} are trained`],
    ["Steps", integer(plan.steps)],
    ["Epochs", decimal(Math.round(plan.epochs * 100) / 100)],
    ["Parameters", `${compact(plan.trained_parameters)} trained of ${compact(plan.parameters)}`],
    ["Device", deviceSummary(plan)],
    ["Path", `${plan.path}: ${plan.path_reason}`],
  ]);
}
