// The install plan: the chosen build, the fallbacks, and why the other builds were rejected.

import { collapsible, detailList, sentence, withCode } from "../lib/components.js";
import { h } from "../lib/dom.js";
import { fileSize, joinPresent, memorySize } from "../lib/format.js";

function gpuLine({ name, arch, memory_bytes: bytes, selected }) {
  return h("div", joinPresent([name, arch, bytes && memorySize(bytes), !selected && "not used"]));
}

function buildList(title, builds, explain) {
  if (builds.length === 0) return null;
  const entries = builds.map((build) =>
    h("li", h("b", `${build.build} ${build.torch_version ?? ""}`), explain?.(build)),
  );
  return collapsible(`${title} (${builds.length})`, h("ul.divided-list", entries));
}

export function planDetails(plan, installedTorch) {
  const { machine } = plan;
  const firstChoice = `torch ${plan.torch_version} for ${plan.backend} ${plan.runtime_version ?? ""}`;
  const hasOtherTorch = installedTorch && installedTorch !== plan.torch_version;
  const installed = `torch ${installedTorch}. An install takes the first available build that works`;
  const variables = Object.entries(plan.env).map((pair) => h("div", h("code", pair.join("="))));
  return [
    h("p", sentence(plan.reason), "."),
    detailList([
      ["System", `${machine.name} (${machine.arch})`],
      ["CPU", machine.cpu.brand],
      ["GPUs", machine.gpus.length > 0 ? machine.gpus.map(gpuLine) : "none"],
      ["First choice", firstChoice],
      ["Installed", hasOtherTorch && installed],
      ["Download", plan.download_bytes && `about ${fileSize(plan.download_bytes)}`],
      ["Variables", variables.length > 0 && variables],
    ]),
    buildList("Fallback builds", plan.candidates.slice(1)),
    buildList("Rejected builds", plan.rejected, (build) => h("span.muted", withCode(build.reason))),
  ];
}
