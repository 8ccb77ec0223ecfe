// Doctor's findings, each with its fix.

import { badge, note, sentence } from "../lib/components.js";
import { h } from "../lib/dom.js";

const TONES = { error: "bad", warning: "warning" };

function findingEntry({ code, severity, message, fix, repairable }) {
  const title = h(
    "div.row",
    badge(severity, TONES[severity]),
    h("code", code),
    repairable && h("span.muted", "Repair fixes this"),
  );
  return h("li", title, h("p", sentence(message)), fix && h("p.muted", sentence(fix)));
}

export function findingList({ findings }) {
  const isHealthy = findings.every((finding) => finding.severity === "info");
  return [
    isHealthy && note("Nothing needs repair.", "good"),
    findings.length > 0 && h("ul.divided-list", findings.map(findingEntry)),
  ];
}
