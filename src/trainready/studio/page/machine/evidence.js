// The result of the active environment's last verification.

import {
  badge,
  collapsible,
  detailList,
  emptyState,
  errorBox,
  note,
  table,
  withCode,
} from "../lib/components.js";
import { h } from "../lib/dom.js";
import { dateTime, decimal, withSpaces } from "../lib/format.js";

const TONES = { passed: "good", failed: "bad" };

function checkRow({ name, status, error, tolerance, detail }) {
  return h(
    "tr",
    h("td", withSpaces(name), detail && h("small", detail)),
    h("td", badge(status, TONES[status])),
    h("td.number", decimal(error)),
    h("td.number", decimal(tolerance)),
  );
}

function checkTable(checks) {
  const count = (status) => checks.filter((check) => check.status === status).length;
  const statuses = [...new Set(checks.map(({ status }) => status))];
  return collapsible(
    `Checks: ${statuses.map((status) => `${count(status)} ${status}`).join(", ")}`,
    table("Checks", ["Check", "Result", "Error", "Tolerance"], checks.map(checkRow)),
  );
}

function outcome(evidence, number, laterTrouble) {
  if (!evidence.passed) return errorBox({ message: evidence.cause, hint: evidence.hint });
  const passed = `Environment ${number} passed a real fine-tune on ${evidence.device_name ?? evidence.device}`;
  if (laterTrouble) return note(`${passed}, but ${laterTrouble}.`);
  return note(`${passed}.`, "good");
}

function lossSummary(losses) {
  if (losses.length === 0) return null;
  return `${decimal(losses[0])} to ${decimal(losses.at(-1))} in ${losses.length} steps`;
}

/** Draws the evidence record. If no environment is installed, offers `installButton` instead. */
export function evidenceDetails({ evidence, number, problem }, installButton, laterTrouble) {
  if (problem) {
    const advice = ". Install gets the planned build, and verifies it with a small fine-tune.";
    const explanation = h("p", withCode(problem.message), advice);
    return emptyState("Nothing is ready to train in yet", explanation, installButton);
  }
  if (!evidence) return emptyState(`Environment ${number} has not been verified`);

  const fallbacks = Object.entries(evidence.switched_off).map(([feature, reason]) =>
    note(`\`${feature}\` is switched off: ${reason}`),
  );
  return [
    outcome(evidence, number, laterTrouble),
    fallbacks,
    detailList([
      ["When", dateTime(evidence.created)],
      ["Model", evidence.model],
      ["Loss", lossSummary(evidence.losses)],
      ["Precision", evidence.dtype],
      ["Attention", evidence.attention],
      ["Kernels", evidence.kernels],
      ...Object.entries(evidence.versions),
    ]),
    evidence.checks.length > 0 && checkTable(evidence.checks),
  ];
}
