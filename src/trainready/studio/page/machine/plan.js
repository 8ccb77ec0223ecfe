// The plan, and why the other builds lost.

import { h } from "../lib/dom.js";
import { capital, fileSize, memory } from "../lib/format.js";
import { facts, folded, prose } from "../lib/parts.js";

const gpu = ({ name, arch, memory_bytes: bytes, selected }) =>
  h(
    "div",
    [name, arch, bytes && memory(bytes), !selected && "not used"].filter(Boolean).join(" · "),
  );

const builds = (title, list, why) =>
  list.length > 0 &&
  folded(
    `${title} (${list.length})`,
    h(
      "ul.lines",
      list.map((each) => h("li", h("b", `${each.build} ${each.torch_version ?? ""}`), why?.(each))),
    ),
  );

export function plan(found, installed) {
  const { machine } = found;
  return [
    h("p", prose(capital(found.reason)), "."),
    facts([
      ["System", `${machine.name} (${machine.arch})`],
      ["CPU", machine.cpu.brand],
      ["GPUs", machine.gpus.length ? machine.gpus.map(gpu) : "none"],
      [
        "First choice",
        `torch ${found.torch_version} for ${found.backend} ${found.runtime_version ?? ""}`,
      ],
      [
        "Installed",
        installed &&
          installed !== found.torch_version &&
          `torch ${installed}. An install takes the first build that can be had and that works`,
      ],
      ["Download", found.download_bytes && `about ${fileSize(found.download_bytes)}`],
      [
        "Variables",
        Object.keys(found.env).length &&
          Object.entries(found.env).map((pair) => h("div", h("code", pair.join("=")))),
      ],
    ]),
    builds("Builds to fall back on", found.candidates.slice(1)),
    builds("Builds that were ruled out", found.rejected, (each) =>
      h("span.quiet", prose(each.reason)),
    ),
  ];
}
