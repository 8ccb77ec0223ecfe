// Doctor's findings, each with its remedy.

import { h } from "../lib/dom.js";
import { capital } from "../lib/format.js";
import { badge, note, prose } from "../lib/parts.js";

const TONES = { error: "bad", warning: "warning" };

const finding = ({ code, severity, message, fix, repairable }) =>
  h(
    "li",
    h(
      "div.row",
      badge(severity, TONES[severity]),
      h("code", code),
      repairable && h("span.quiet", "Repair mends this"),
    ),
    h("p", prose(capital(message))),
    fix && h("p.quiet", prose(capital(fix))),
  );

export const findings = (list) => [
  list.every((each) => each.severity === "info") && note("Nothing needs repair.", "good"),
  list.length > 0 && h("ul.lines", list.map(finding)),
];
