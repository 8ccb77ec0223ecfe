// Which model answers, and how: beside its base, with tools, with a system prompt.

import { get, Problem } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { baseName } from "../lib/format.js";
import { checkbox, field, folded, input, select } from "../lib/parts.js";
import { toolList } from "./tools.js";

const chosen = {
  model: "",
  compare: false,
  tools: false,
  system: "",
  temperature: "",
  max_tokens: "",
};

function number(name) {
  const text = chosen[name].trim().replace(/^(\d*),(\d{1,2})$/, "$1.$2");
  if (Number.isNaN(Number(text)))
    throw new Problem({ message: `\`${text}\` is no number`, hint: "correct it under Options" });
  return text ? Number(text) : null;
}

export function chatSetup(screen, model) {
  const choices = screen.watch(() => get("chat/choices"));
  const tools = toolList(screen);
  if (model) chosen.model = model;
  const set = (name) => (value) => {
    chosen[name] = value;
    screen.drawNow();
  };
  const current = () =>
    chosen.model || [...choices.value.runs, ...choices.value.files][0]?.path || "";
  const isRun = () => choices.value.runs.some((run) => run.path === current());
  const hasTools = () => choices.value.tools.servers.length > 0;

  function draw() {
    const { runs, files } = choices.value;
    const models = [...runs, ...files].map(({ path, name }) => [path, name]);
    if (!models.some(([path]) => path === current())) models.push([current(), baseName(current())]);
    const toggle = (name, text, isPossible, why) =>
      h(
        "label.check",
        { title: !isPossible && why },
        checkbox(chosen[name] && isPossible, set(name), { disabled: !isPossible }),
        text,
      );
    return h(
      "div.setup",
      h(
        "div.row",
        select(models, current(), set("model"), { "aria-label": "Model" }),
        toggle("compare", "Beside the base model", isRun(), "Only a run has a base model"),
        toggle("tools", "Use tools", hasTools(), "No MCP server is set up; see Options"),
      ),
      folded(
        "Options",
        field(
          "System prompt",
          h("textarea", {
            rows: 2,
            value: chosen.system,
            oninput: (event) => set("system")(event.target.value),
          }),
        ),
        h(
          "div.fields",
          field(
            "Temperature",
            input(chosen.temperature, set("temperature"), {
              inputmode: "decimal",
              placeholder: chosen.compare && isRun() ? "0" : "automatic",
            }),
          ),
          field(
            "Longest answer, in tokens",
            input(chosen.max_tokens, set("max_tokens"), {
              inputmode: "numeric",
              placeholder: chosen.compare && isRun() ? "automatic" : "no limit",
            }),
          ),
        ),
        tools(choices.value.tools),
      ),
    );
  }

  return {
    choices,
    draw,
    take: (stored) =>
      Object.assign(chosen, stored, {
        temperature: String(stored.temperature ?? ""),
        max_tokens: String(stored.max_tokens ?? ""),
      }),
    value: () => ({
      model: current(),
      compare: chosen.compare && isRun(),
      tools: chosen.tools && hasTools(),
      system: chosen.system,
      temperature: number("temperature"),
      max_tokens: number("max_tokens"),
    }),
  };
}
