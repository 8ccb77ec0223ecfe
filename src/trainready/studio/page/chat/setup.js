// A chat's settings: the model, comparison with its base, tools, the system prompt and sampling.
// They are the conversation's saved ones, with the user's unsent changes on top.

import { get, StudioError } from "../lib/api.js";
import { button, checkbox, field, input, note, removeButton, select } from "../lib/components.js";
import { h } from "../lib/dom.js";
import { baseName } from "../lib/format.js";
import { icon } from "../lib/icons.js";
import { chatDraft } from "./drafts.js";
import { NUMBER_FIELDS, parseNumber } from "./numbers.js";
import { hasServers, toolList, toolSwitches } from "./tools.js";

const CHOICES_POLL_SECONDS = 15;
const DEFAULTS = { model: "", compare: false, tools: false, builtin_tools: [], system: "" };

const changesOf = (id) => chatDraft(`setup.${id ?? "new"}`, {});

export function chatSetup(screen, conversation, linkedModel) {
  const choices = screen.poll(
    () => get("chat/choices"),
    () => CHOICES_POLL_SECONDS,
  );
  const drawTools = toolList(screen);
  let isOpen = false;
  if (linkedModel) changesOf(null).update({ model: linkedModel });

  const changes = () => changesOf(conversation.value.id);
  const settings = () => ({ ...DEFAULTS, ...conversation.value.setup, ...changes().value });

  function change(name, value) {
    changes().update({ [name]: value });
    screen.drawNow();
  }

  const allModels = () => [...choices.value.runs, ...choices.value.files];
  const isRun = () => choices.value.runs.some((run) => run.path === currentModel());
  const isComparing = () => settings().compare && isRun();

  /** Returns the chosen model's path. A saved chat whose model is gone has none, until one is chosen. */
  function currentModel() {
    const { id, setup, has_model: hasModel } = conversation.value;
    const { model } = settings();
    const listed = allModels().find(({ path, name }) => model === path || model === name);
    if (id && model === setup.model) return hasModel ? (listed?.path ?? model) : "";
    if (listed || model === linkedModel) return listed?.path ?? model;
    return id ? "" : (allModels()[0]?.path ?? "");
  }

  function modelSelect() {
    const current = currentModel();
    const options = allModels().map(({ path, name }) => [path, name]);
    if (!options.some(([path]) => path === current)) {
      options.unshift([current, baseName(current) || "Choose a model"]);
    }
    return select(options, current, (path) => change("model", path), { "aria-label": "Model" });
  }

  function setOpen(value) {
    isOpen = value;
    screen.drawNow();
  }

  function optionsButton() {
    const content = [icon("options"), h("span.wide-label", "Options")];
    return button(content, () => setOpen(!isOpen), { "aria-expanded": String(isOpen) });
  }

  function compareSwitch() {
    const box = checkbox(isComparing(), (isOn) => change("compare", isOn), { disabled: !isRun() });
    const title = !isRun() && "Only a run has a base model";
    return h("label.check", { title }, box, "Compare with the base model");
  }

  function numberField(name, placeholder) {
    const typed = String(settings()[name] ?? "");
    const { label, isWhole } = NUMBER_FIELDS[name];
    const { problem } = parseNumber(name, typed);
    const control = input(typed, (text) => change(name, text), {
      inputmode: isWhole ? "numeric" : "decimal",
      placeholder,
      "aria-invalid": problem && "true",
    });
    return field(label, control, problem);
  }

  function options() {
    const systemPrompt = h("textarea", {
      rows: 3,
      value: settings().system,
      oninput: (event) => change("system", event.target.value),
    });
    const { default_context: context, compared_tokens: comparedTokens } = choices.value;
    return h(
      "div.stack",
      field("System prompt", systemPrompt),
      h(
        "div.fields",
        numberField("temperature", isComparing() ? "0" : "automatic"),
        numberField("max_tokens", isComparing() ? comparedTokens : "no limit"),
        numberField("context", context),
      ),
      drawTools(choices.value.tools),
    );
  }

  /** Shows the system prompt while Options is closed, so that none ever applies unseen. */
  function activeSystemPrompt() {
    const { system } = settings();
    if (!system.trim()) return null;
    function edit() {
      setOpen(true);
      screen.element.querySelector(".setup textarea").focus();
    }
    const text = h("span", h("b", "System prompt: "), system);
    return h(
      "div.active-prompt",
      button(text, edit, { class: "plain", title: system }),
      removeButton("Remove the prompt", () => change("system", "")),
    );
  }

  function draw() {
    const switches = toolSwitches(settings(), choices.value.tools, change);
    return h(
      "div.setup",
      { class: isOpen && "open" },
      !currentModel() &&
        note("This chat's model has been deleted or moved. Choose another to go on."),
      h("div.row.switches", compareSwitch(), switches),
      isOpen ? options() : activeSystemPrompt(),
    );
  }

  /** Returns the settings as the server takes them. */
  function values() {
    const all = settings();
    for (const name in NUMBER_FIELDS) {
      const { value, problem } = parseNumber(name, all[name]);
      if (problem) throw new StudioError({ message: problem, hint: "correct it under Options" });
      all[name] = value;
    }
    return {
      ...all,
      model: currentModel(),
      compare: isComparing(),
      tools: all.tools && hasServers(choices.value.tools),
      system: all.system.trim() ? all.system : "",
    };
  }

  /** Calls `send` with the settings. Once it has succeeded, they are the conversation's own. */
  async function sending(send) {
    const [unsent, sent] = [changes(), values()];
    const before = JSON.stringify(unsent.value);
    await send(sent);
    if (JSON.stringify(unsent.value) === before) unsent.set(null); // unless changed meanwhile
    changesOf(null).update({ model: sent.model, compare: sent.compare });
  }

  /** Prepares a new chat, which takes over only the model and whether it is compared. */
  function startNew() {
    if (!choices.value || !conversation.value) return;
    changesOf(null).set({ model: currentModel(), compare: isComparing() });
    screen.redraw();
  }

  const hasModels = () => Boolean(linkedModel) || allModels().length > 0;

  return { choices, hasModels, modelSelect, optionsButton, draw, settings, sending, startNew };
}
