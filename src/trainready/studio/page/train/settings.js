// The form fields for `train`'s options. The server lists the options, so new ones appear here too.

import { button, collapsible, field, input, select } from "../lib/components.js";
import { h } from "../lib/dom.js";
import { capitalize, decimal, withSpaces } from "../lib/format.js";

const OPTIONS_WITH_PICKERS = ["model", "data"];
const MAIN_OPTIONS = ["method", "reward", "epochs", "max_steps", "learning_rate", "rank", "output"];

const optionLabel = (name) => capitalize(withSpaces(name));
const optionFlag = (name) => `--${name.replaceAll("_", "-")}`;

/** Returns the options that apply to the selected method. */
function optionsForMethod(options, values) {
  const method = values.method || options.find(({ name }) => name === "method")?.default;
  return options.filter(({ methods }) => !methods || methods.includes(method));
}

/** Returns the form's values, without blank ones and those that the method does not use. */
export function valuesToSend(options, values) {
  const used = optionsForMethod(options, values).filter(({ name }) => values[name]?.trim());
  return Object.fromEntries(used.map(({ name }) => [name, values[name]]));
}

/**
 * Describes what a blank field means: the value that an earlier stage decides, or else the option's
 * default, or else what the dry run chose.
 */
function defaultText(option, planned) {
  const hasDefault = String(option.default ?? "") !== ""; // an empty list counts as no default
  const plannedName = option.name === "max_steps" ? "steps" : option.name;
  const value =
    planned.inherited?.[option.name] ?? (hasDefault ? option.default : planned[plannedName]);
  if (typeof value === "boolean") return value ? "yes" : "no";
  if (typeof value === "number") return decimal(value);
  return String(value ?? "") || "automatic";
}

function focusField(name) {
  const control = document.querySelector(`[name=${name}]`);
  control?.closest("details")?.setAttribute("open", "");
  control?.focus();
}

/** Returns the names of the options whose flags the texts mention. */
export function mentionedOptions(options, texts) {
  const flags = texts.join(" ").match(/--[a-z\d-]+/g) ?? [];
  return options.map(({ name }) => name).filter((name) => flags.includes(optionFlag(name)));
}

/** Draws a button for each of the named options, which jumps to that field of the form. */
export function fieldShortcuts(names) {
  const buttons = [...new Set(names)]
    .filter((name) => !OPTIONS_WITH_PICKERS.includes(name))
    .map((name) => button(`Set “${optionLabel(name)}”`, () => focusField(name)));
  return buttons.length > 0 && h("div.row", buttons);
}

function optionControl(option, value, onChange, planned) {
  const { name, choices } = option;
  if (!choices?.length) {
    const placeholder = name === "reward" ? "" : defaultText(option, planned);
    return input(value, onChange, { name, placeholder });
  }
  // Once a value is chosen, the dry run reflects that value and no longer the default.
  const blankTitle = `${defaultText(option, value ? { inherited: planned.inherited } : planned)} (default)`;
  const others = choices.filter((choice) => choice !== option.default || choice === value);
  const entries = [["", blankTitle], ...others.map((choice) => [choice, choice])];
  return select(entries, value, onChange, { name });
}

/** Draws the main options, and the others in a collapsed section. `planned` is the dry run's plan. */
export function settingsForm(options, values, setValue, planned) {
  function optionField(option) {
    const { name, help } = option;
    const onChange = (text) => setValue(name, text);
    const control = optionControl(option, values[name] ?? "", onChange, planned);
    return h("div", { key: name }, field(optionLabel(name), control, help));
  }

  const offered = optionsForMethod(options, values).filter(
    ({ name }) => !OPTIONS_WITH_PICKERS.includes(name),
  );
  const mainFields = MAIN_OPTIONS.map((name) => {
    const option = offered.find((each) => each.name === name);
    return option && optionField(option);
  });

  const advanced = offered.filter(({ name }) => !MAIN_OPTIONS.includes(name));
  const groupTitles = [...new Set(advanced.map(({ group }) => group))];
  const groups = groupTitles.map((title) => {
    const fields = advanced.filter(({ group }) => group === title).map(optionField);
    return h("fieldset", h("legend", title), h("div.fields", fields));
  });
  const changedCount = advanced.filter(({ name }) => values[name]).length;
  const title = changedCount > 0 ? `More settings (${changedCount} changed)` : "More settings";

  return [h("div.fields", mainFields), collapsible(title, groups)];
}
