// The current load and memory use of the GPUs and the CPU.

import { badge, card, progressBar } from "../lib/components.js";
import { h } from "../lib/dom.js";
import { memorySize } from "../lib/format.js";

const NO_GPU_METRICS = "No GPU reports its load. The plan below lists every GPU that was detected.";

function gauge(label, text, fraction) {
  return h("div.gauge", h("span.muted", label), h("b", text), progressBar(label, fraction));
}

function deviceCard({ vendor, name, busy_percent: busy, used_bytes: used, total_bytes: total }) {
  const isGpu = vendor !== "cpu";
  const load = busy === null ? "not reported" : `${Math.round(busy)}%`;
  const memory = total ? `${memorySize(used)} of ${memorySize(total)}` : "not reported";
  return card(
    [name, isGpu && badge(vendor.toUpperCase())],
    h(
      "div.pair",
      gauge("Load", load, busy / 100),
      gauge(isGpu ? "VRAM" : "RAM", memory, used / total),
    ),
  );
}

export function deviceCards({ cpu, gpus }) {
  const noGpuCard = gpus.length === 0 && card("GPU", h("p.muted", NO_GPU_METRICS));
  return h("div.tiles", [...gpus, cpu].map(deviceCard), noGpuCard);
}
