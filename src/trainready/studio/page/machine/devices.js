// The GPUs and the CPU, with their load and memory just now.

import { h } from "../lib/dom.js";
import { memory } from "../lib/format.js";
import { badge, card, meter } from "../lib/parts.js";

const gauge = (label, text, share) =>
  h("div.gauge", h("span.quiet", label), h("b", text), meter(label, share));

function device({ vendor, name, busy_percent: busy, used_bytes: used, total_bytes: total }) {
  return card(
    [name, vendor !== "cpu" && badge(vendor.toUpperCase())],
    h(
      "div.pair",
      gauge("Load", busy === null ? "not reported" : `${Math.round(busy)}%`, busy / 100),
      gauge("Memory", total ? `${memory(used)} of ${memory(total)}` : "not reported", used / total),
    ),
  );
}

export const devices = ({ cpu, gpus }) =>
  h(
    "div.tiles",
    [...gpus, cpu].map(device),
    !gpus.length &&
      card(
        "GPU",
        h(
          "p.quiet",
          "None reports its load here. The plan below lists every GPU that was detected.",
        ),
      ),
  );
