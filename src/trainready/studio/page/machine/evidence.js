// The last evidence record of the active environment.

import { h } from "../lib/dom.js";
import { figure, moment, spaced } from "../lib/format.js";
import { badge, empty, facts, folded, note, problem, prose, table } from "../lib/parts.js";

const TONES = { passed: "good", failed: "bad" };

const check = ({ name, status, error, tolerance, detail }) =>
  h(
    "tr",
    h("td", spaced(name), detail && h("small", detail)),
    h("td", badge(status, TONES[status])),
    h("td.number", figure(error)),
    h("td.number", figure(tolerance)),
  );

export function evidence({ evidence: record, number, problem: lack }, installButton, isBroken) {
  if (lack) {
    return empty(
      "Nothing is ready to train in yet",
      h(
        "p",
        prose(lack.message),
        ". Installing gets the planned build, and proves it with a small fine-tune.",
      ),
      installButton,
    );
  }
  if (!record) return empty(`Environment ${number} has not been verified`);
  const passed = record.checks.filter((each) => each.status === "passed").length;
  const proof = `Environment ${number} passed a real fine-tune on ${record.device_name}`;
  return [
    record.passed
      ? note(
          `${proof}${isBroken ? ", but Doctor has found an error since" : ""}.`,
          isBroken ? "warning" : "good",
        )
      : problem({ message: record.cause, hint: record.hint }),
    Object.entries(record.switched_off).map(([part, why]) =>
      note(`\`${part}\` is switched off: ${why}`),
    ),
    facts([
      ["When", moment(record.created)],
      ["Model", record.model],
      [
        "Loss",
        record.losses.length &&
          `${figure(record.losses[0])} to ${figure(record.losses.at(-1))} in ${record.losses.length} steps`,
      ],
      ["Computed in", `${record.dtype}, with ${record.attention} attention`],
      ["Kernels", record.kernels],
      ...Object.entries(record.versions),
    ]),
    folded(
      `${passed} of ${record.checks.length} checks passed`,
      table("Checks", ["Check", "Result", "Error", "Limit"], record.checks.map(check)),
    ),
  ];
}
