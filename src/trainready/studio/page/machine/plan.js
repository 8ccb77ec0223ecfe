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

/** Says why the installed build was chosen. The plan's own reason is about its first choice. */
function choiceReason(plan, { torch_version: installed, failed_builds: failedBuilds }) {
  const first = plan.torch_version;
  if (!installed || !first || installed === first) return plan.reason;
  if (failedBuilds.length > 0) {
    return `the install fell back to torch ${installed}, because torch ${failedBuilds.join(" and ")} failed verification on this machine`;
  }
  return `the install took torch ${installed}, the best build that it could get at the time. “Install updates” tries torch ${first} first`;
}

export function planDetails(plan, environment = {}) {
  const { machine } = plan;
  const firstChoice = `torch ${plan.torch_version} for ${plan.backend} ${plan.runtime_version ?? ""}`;
  const variables = Object.entries(plan.env).map((pair) => h("div", h("code", pair.join("="))));
  return [
    h("p", sentence(choiceReason(plan, environment)), "."),
    detailList([
      ["System", `${machine.name} (${machine.arch})`],
      ["CPU", machine.cpu.brand],
      ["GPUs", machine.gpus.length > 0 ? machine.gpus.map(gpuLine) : "none"],
      ["First choice", plan.torch_version && firstChoice],
      ["Installed", environment.torch_version && `torch ${environment.torch_version}`],
      ["Download", plan.download_bytes && `about ${fileSize(plan.download_bytes)}`],
      ["Variables", variables.length > 0 && variables],
    ]),
    buildList("Fallback builds", plan.candidates.slice(1)),
    buildList("Rejected builds", plan.rejected, (build) => h("span.muted", withCode(build.reason))),
  ];
}
