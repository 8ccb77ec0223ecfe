// The form fields for `train`'s options. The server lists the options, so new ones appear here too.

import { button, collapsible, field, input, note, select, withCode } from "../lib/components.js";
import { h } from "../lib/dom.js";
import { decimal, joinPresent } from "../lib/format.js";
import { fieldError, invalidProps, optionLabel, reword } from "./messages.js";
import { rewardPicker } from "./rewards.js";
import { methodOf, optionsForMethod } from "./values.js";

const OPTIONS_WITH_PICKERS = ["model", "data", "data_weights", "columns", "reward"];
const MAIN_OPTIONS = ["method", "epochs", "max_steps", "learning_rate", "rank", "output"];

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

/** Draws a button for each of the named options, which jumps to that field, and then `more`. */
export function fieldShortcuts(names, { options, values }, more) {
  const offered = optionsForMethod(options, values).map(({ name }) => name);
  const buttons = [...new Set(names)]
    .filter((name) => offered.includes(name))
    .map((name) => button(`Set “${optionLabel(name)}”`, () => focusField(name)));
  return (buttons.length > 0 || more) && h("div.row", buttons, more);
}

function optionControl(option, value, onChange, planned, error) {
  const { name, choices, many } = option;
  const props = { name, ...invalidProps(name, error) };
  if (!choices?.length) {
    props.placeholder = defaultText(option, planned);
    if (!many) return input(value, onChange, props);
    const oninput = (event) => onChange(event.target.value);
    const rows = value.split("\n").length;
    return h("textarea", { ...props, value, oninput, rows, spellcheck: "false" });
  }
  // Once a value is chosen, the dry run reflects that value and no longer the default.
  const blankTitle = `${defaultText(option, value ? { inherited: planned.inherited } : planned)} (default)`;
  const others = choices.filter((choice) => choice !== option.default || choice === value);
  if (value && !others.includes(value)) others.push(value); // a link may give any text
  const entries = [["", blankTitle], ...others.map((choice) => [choice, choice])];
  return select(entries, value, onChange, props);
}

/** Names the fields that were filled in for another method, and are hidden now. */
function leftOutNote({ options, values }) {
  const offered = optionsForMethod(options, values);
  const names = options
    .filter((option) => !offered.includes(option) && values[option.name]?.trim())
    .map(({ name }) => `“${optionLabel(name)}”`);
  if (names.length === 0) return null;
  return note(
    `left out, because ${methodOf(options, values)} has no use for it: ${names.join(", ")}`,
  );
}

/**
 * Returns a function that draws the main options, and the others in a collapsed section. It takes
 * the dry run's plan.
 */
export function settingsForm(screen, form) {
  const drawRewards = rewardPicker(screen, form);

  function optionField(option, planned) {
    const { name } = option;
    const error = form.errors[name];
    const onChange = (text) => form.setValue(name, text);
    const control = optionControl(option, form.values[name] ?? "", onChange, planned, error);
    // The error takes the place of the help, right under the control.
    const help = !error && withCode(reword(option.help, form.options));
    return h("div", { key: name }, field(optionLabel(name), control, help), fieldError(error));
  }

  function moreSettings(options, planned) {
    const groupTitles = [...new Set(options.map(({ group }) => group))];
    const groups = groupTitles.map((title) => {
      const own = options.filter(({ group }) => group === title);
      const fields = own.map((option) => optionField(option, planned));
      return h("fieldset", h("legend", title), h("div.fields", fields));
    });
    const changed = options.filter(({ name }) => form.values[name]).length;
    const wrong = options.filter(({ name }) => form.errors[name]).length;
    const counts = joinPresent(
      [changed && `${changed} changed`, wrong && `${wrong} to correct`],
      ", ",
    );
    return collapsible(counts ? `More settings (${counts})` : "More settings", groups);
  }

  return (planned) => {
    const offered = optionsForMethod(form.options, form.values);
    const mainFields = MAIN_OPTIONS.map((name) => {
      const option = offered.find((each) => each.name === name);
      return option && optionField(option, planned);
    });
    const placed = [...MAIN_OPTIONS, ...OPTIONS_WITH_PICKERS];
    const advanced = offered.filter(({ name }) => !placed.includes(name));
    return [
      h("div.fields", mainFields),
      offered.some(({ name }) => name === "reward") && drawRewards(),
      leftOutNote(form),
      moreSettings(advanced, planned),
    ];
  };
}
