// A chat's settings: the model, comparison with its base, tools, the system prompt and sampling.

import { get, StudioError } from "../lib/api.js";
import { checkbox, collapsible, field, input, select } from "../lib/components.js";
import { h } from "../lib/dom.js";
import { baseName } from "../lib/format.js";
import { toolList } from "./tools.js";

// Kept at module level, so that the settings survive a visit to another view.
const settings = {
  model: "",
  compare: false,
  tools: false,
  system: "",
  temperature: "",
  max_tokens: "",
};

/** Parses a field's text, which may have a decimal comma. An empty field gives null. */
function parseNumber(typed) {
  const text = typed.trim().replace(/^(\d*),(\d{1,2})$/, "$1.$2");
  if (Number.isNaN(Number(text))) {
    const hint = "correct it under Options";
    throw new StudioError({ message: `\`${text}\` is not a number`, hint });
  }
  return text ? Number(text) : null;
}

export function chatSetup(screen, initialModel) {
  const choices = screen.poll(() => get("chat/choices"));
  const drawTools = toolList(screen);
  if (initialModel) settings.model = initialModel;

  const setter = (name) => (value) => {
    settings[name] = value;
    screen.drawNow();
  };
  const allModels = () => [...choices.value.runs, ...choices.value.files];
  const currentModel = () => settings.model || allModels()[0]?.path || "";
  const isRun = () => choices.value.runs.some((run) => run.path === currentModel());
  const isComparing = () => settings.compare && isRun();
  const hasTools = () => choices.value.tools.servers.length > 0;

  function modelSelect() {
    const current = currentModel();
    const options = allModels().map(({ path, name }) => [path, name]);
    if (!options.some(([path]) => path === current)) options.push([current, baseName(current)]);
    return select(options, current, setter("model"), { "aria-label": "Model" });
  }

  function toggle(name, label, isAvailable, whyUnavailable) {
    const box = checkbox(settings[name] && isAvailable, setter(name), { disabled: !isAvailable });
    return h("label.check", { title: !isAvailable && whyUnavailable }, box, label);
  }

  function options() {
    const systemPrompt = h("textarea", {
      rows: 2,
      value: settings.system,
      oninput: (event) => setter("system")(event.target.value),
    });
    const temperature = input(settings.temperature, setter("temperature"), {
      inputmode: "decimal",
      placeholder: isComparing() ? "0" : "automatic",
    });
    const maxTokens = input(settings.max_tokens, setter("max_tokens"), {
      inputmode: "numeric",
      placeholder: isComparing() ? "automatic" : "no limit",
    });
    return collapsible(
      "Options",
      field("System prompt", systemPrompt),
      h("div.fields", field("Temperature", temperature), field("Max tokens", maxTokens)),
      drawTools(choices.value.tools),
    );
  }

  function draw() {
    const topRow = h(
      "div.row",
      modelSelect(),
      toggle("compare", "Compare with the base model", isRun(), "Only a run has a base model"),
      toggle("tools", "Use tools", hasTools(), "No MCP server is set up; see Options"),
    );
    return h("div.setup", topRow, options());
  }

  /** Takes over the settings of a saved conversation. */
  function restore(saved) {
    Object.assign(settings, saved, {
      temperature: String(saved.temperature ?? ""),
      max_tokens: String(saved.max_tokens ?? ""),
    });
  }

  /** Returns the settings as the server takes them. */
  function value() {
    return {
      model: currentModel(),
      compare: isComparing(),
      tools: settings.tools && hasTools(),
      system: settings.system,
      temperature: parseNumber(settings.temperature),
      max_tokens: parseNumber(settings.max_tokens),
    };
  }

  return { choices, draw, restore, value };
}
