// The user's MCP servers, and each call that a model wants to make of them.

import { get } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { visible } from "../lib/format.js";
import { badge, button, codeBlock, folded, loading, problem } from "../lib/parts.js";

const EXAMPLE = '{"mcpServers": {"NAME": {"command": "PROGRAM", "args": ["..."]}}}';
const STATES = {
  asking: ["needs your consent", "warning"],
  allowed: ["running", "live"],
  done: ["done", "good"],
  failed: ["failed", "bad"],
  refused: ["not allowed"],
};

export function toolList(screen) {
  let started = [];
  const start = screen.action(async () => (started = await get("tools")));
  const server = ({ name, tools, failure }) =>
    h(
      "li",
      h("b", name),
      failure ? problem({ message: failure }) : h("span.quiet", tools.join(", ") || "has no tools"),
    );

  return ({ file, servers, problem: fault }) =>
    h(
      "div.stack",
      h(
        "p.quiet",
        "Tools, such as web search or running code, come from the MCP servers in ",
        h("code", file),
        ". Every call waits for your consent.",
      ),
      problem(fault ?? start.error),
      servers.length
        ? h("div.row", button(`List the tools of ${servers.join(", ")}`, start.run))
        : codeBlock("Write that file like this, then reload", EXAMPLE),
      start.busy && loading("Starting the servers"),
      h("ul.lines", started.map(server)),
    );
}

export function toolCall({ id, server, name, arguments: given, repaired, status, result }, decide) {
  const argument = ([key, value]) => [
    h("dt", visible(key)),
    h("dd", h("pre", visible(typeof value === "string" ? value : JSON.stringify(value, null, 2)))),
  ];
  return h(
    "div.call",
    { key: id, class: status, role: "group", "aria-label": `Call of ${name}` },
    h(
      "div.row",
      h("b", name),
      h("span.quiet", `from ${server}`),
      badge(...STATES[status]),
      repaired && badge("repaired"),
    ),
    h("dl.facts", Object.entries(given).map(argument)),
    status === "asking" &&
      decide &&
      h(
        "div.row",
        button("Allow once", () => decide(id, true), { class: "primary" }),
        button("Refuse", () => decide(id, false)),
      ),
    ["done", "failed"].includes(status) && folded("Result", h("pre.log", result)),
  );
}
