// The user's MCP servers, and the tool calls that a model makes.

import { get } from "../lib/api.js";
import {
  badge,
  button,
  checkbox,
  codeBlock,
  collapsible,
  errorBox,
  loading,
} from "../lib/components.js";
import { h } from "../lib/dom.js";
import { escapeControls } from "../lib/format.js";

const EXAMPLE_CONFIG = '{"mcpServers": {"NAME": {"command": "PROGRAM", "args": ["..."]}}}';
const STATUS_BADGES = {
  asking: ["needs your consent", "warning"],
  allowed: ["running", "live"],
  done: ["done", "good"],
  failed: ["failed", "bad"],
  refused: ["not allowed"],
};

function serverEntry({ name, tools, failure }) {
  if (failure) return h("li", h("b", name), errorBox({ message: failure }));
  return h("li", h("b", name), h("span.muted", tools.join(", ") || "has no tools"));
}

/** Returns a function that draws the MCP configuration, with a button that lists its tools. */
export function toolList(screen) {
  let startedServers = [];
  const start = screen.action(async () => {
    startedServers = await get("tools");
  });

  return ({ file, servers, problem }) =>
    h(
      "div.stack",
      h(
        "p.muted",
        "Tools, such as web search or running code, come from the MCP servers in ",
        h("code", file),
        ". Every call waits for your consent.",
      ),
      errorBox(problem ?? start.error),
      servers.length > 0
        ? h("div.row", button(`List the tools of ${servers.join(", ")}`, start.run))
        : codeBlock("Write that file like this, then reload", EXAMPLE_CONFIG),
      start.busy && loading("Starting the servers"),
      h("ul.divided-list", startedServers.map(serverEntry)),
    );
}

/** Draws the switches of a chat's tools. `change(name, value)` sets one of its settings. */
export function toolSwitches(settings, { servers }, change) {
  const disabled = servers.length === 0;
  const box = checkbox(settings.tools && !disabled, (isOn) => change("tools", isOn), { disabled });
  const title = disabled && "No MCP server is set up; see Options";
  return h("label.check", { title }, box, "Use tools");
}

function argumentEntry([name, value]) {
  const text = typeof value === "string" ? value : JSON.stringify(value, null, 2);
  return [h("dt", escapeControls(name)), h("dd", h("pre", escapeControls(text)))];
}

/** Draws one tool call. With `decide(id, allow)`, a call that needs consent gets its buttons. */
export function toolCall(call, decide) {
  const { id, server, name, repaired, status, result } = call;
  const title = h(
    "div.row",
    h("b", name),
    h("span.muted", `from ${server}`),
    badge(...STATUS_BADGES[status]),
    repaired && badge("repaired"),
  );
  const consentButtons = h(
    "div.row",
    button("Allow once", () => decide(id, true), { class: "primary" }),
    button("Refuse", () => decide(id, false)),
  );
  const hasResult = status === "done" || status === "failed";
  return h(
    "div.call",
    { key: id, class: status, role: "group", "aria-label": `Call of ${name}` },
    title,
    h("dl.detail-list", Object.entries(call.arguments).map(argumentEntry)),
    status === "asking" && decide && consentButtons,
    hasResult && collapsible("Result", h("pre.log", result)),
  );
}
