// The switches for tools, the user's MCP servers, and the tool calls that a model makes.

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
const BUILTIN_TOOLS = [
  ["search", "Web search", "The model may send a query to public search engines, if you allow it"],
  ["python", "Python", "The model may run code in a sandbox without files or network"],
  ["canvas", "Canvas", "Web pages in the model's answers get a button that runs them in a sandbox"],
];
const SHORT_RESULT_LENGTH = 500; // characters; a longer result is folded
const STATUS_BADGES = {
  asking: ["needs your consent", "warning"],
  allowed: ["running", "live"],
  done: ["done", "good"],
  failed: ["failed", "bad"],
  refused: ["not allowed"],
};

/** A file that cannot be read counts too, or a chat would lose its tools without a word. */
export const hasServers = ({ servers, problem }) => servers.length > 0 || Boolean(problem);

/** Draws a checkbox for each kind of tool. `change(name, value)` sets one of the `settings`. */
export function toolSwitches(settings, mcp, change) {
  const builtinSwitches = BUILTIN_TOOLS.map(([name, label, title]) => {
    const others = settings.builtin_tools.filter((each) => each !== name);
    const onChange = (isOn) => change("builtin_tools", isOn ? [...others, name] : others);
    const box = checkbox(settings.builtin_tools.includes(name), onChange);
    return h("label.check", { title }, box, label);
  });
  const serversBox = checkbox(settings.tools, (isOn) => change("tools", isOn));
  return [
    builtinSwitches,
    hasServers(mcp) &&
      h("label.check", { title: mcp.servers.join(", ") }, serversBox, "MCP servers"),
  ];
}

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
        "Web search sends the model's query to public search engines. ",
        "More tools can come from the MCP servers in ",
        h("code", file),
        ". Every call waits for your consent.",
      ),
      errorBox(problem ?? start.error),
      servers.length > 0
        ? h("div.row", button(`List the tools of ${servers.join(", ")}`, start.run))
        : codeBlock("Write that file like this", EXAMPLE_CONFIG),
      start.busy && loading("Starting the servers"),
      h("ul.divided-list", startedServers.map(serverEntry)),
    );
}

function argumentEntry([name, value]) {
  const text = typeof value === "string" ? value : JSON.stringify(value, null, 2);
  return [h("dt", escapeControls(name)), h("dd", h("pre", escapeControls(text)))];
}

function sourceEntry({ title, url }) {
  const link = h(
    "a",
    { href: url, title: url, target: "_blank", rel: "noreferrer" },
    escapeControls(title),
  );
  // Anyone can give a page any title, so its host is shown too.
  return h("li", link, h("small.muted", url.split("/")[2]));
}

function drawResult({ result, sources }) {
  const text = h("pre.log", result);
  const isFolded = sources.length > 0 || result.length > SHORT_RESULT_LENGTH;
  return isFolded ? collapsible("Result", text) : text;
}

/** Draws one tool call. With `decide(id, allow)`, a call that needs consent gets its buttons. */
export function toolCall(call, decide) {
  const { id, server, name, repaired, status, sources } = call;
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
    sources.length > 0 && h("ol.sources", { "aria-label": "Sources" }, sources.map(sourceEntry)),
    hasResult && drawResult(call),
  );
}
