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
  const used = optionsForMethod(options, values);
  const unusedNames = options.filter((option) => !used.includes(option)).map(({ name }) => name);
  const entries = Object.entries(values);
  return Object.fromEntries(
    entries.filter(([name, text]) => text.trim() && !unusedNames.includes(name)),
  );
}

/** Describes what a blank field means: the option's default, or else what the dry run chose. */
function defaultText(option, planned) {
  const hasDefault = String(option.default ?? "") !== ""; // an empty list counts as no default
  const plannedName = option.name === "max_steps" ? "steps" : option.name;
  const value = hasDefault ? option.default : planned[plannedName];
  if (typeof value === "boolean") return value ? "yes" : "no";
  if (typeof value === "number") return decimal(value);
  return value ?? "automatic";
}

function focusField(name) {
  const control = document.querySelector(`[name=${name}]`);
  control?.closest("details")?.setAttribute("open", "");
  control?.focus();
}

/** Draws a button for each flag that an error mentions, which jumps to that field of the form. */
export function fieldShortcuts(options, error) {
  if (!error) return null;
  const flags = `${error.message} ${error.details} ${error.hint}`.match(/--[a-z\d-]+/g) ?? [];
  const buttons = options
    .filter(({ name }) => !OPTIONS_WITH_PICKERS.includes(name) && flags.includes(optionFlag(name)))
    .map(({ name }) => button(`Set “${optionLabel(name)}”`, () => focusField(name)));
  return buttons.length > 0 && h("div.row", buttons);
}

function optionControl(option, value, onChange, planned) {
  const { name, choices } = option;
  if (!choices?.length) {
    const placeholder = name === "reward" ? "" : defaultText(option, planned);
    return input(value, onChange, { name, placeholder });
  }
  // Once a value is chosen, the dry run reflects that value and no longer the default.
  const blankTitle = `${defaultText(option, value ? {} : planned)} (default)`;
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
