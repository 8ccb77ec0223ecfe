// `train`'s options as fields. The server lists them, so a new flag appears here by itself.

import { h } from "../lib/dom.js";
import { capital, figure, spaced } from "../lib/format.js";
import { button, field, folded, input, select } from "../lib/parts.js";

const ELSEWHERE = ["model", "data"];
const FIRST = ["method", "reward", "epochs", "max_steps", "learning_rate", "rank", "output"];

function applies(option, options, typed) {
  const method = typed.method || options.find((each) => each.name === "method").default;
  return !option.methods || option.methods.includes(method);
}

/** What was typed, without the blanks and what the method has no use for. */
export function applicable(options, typed) {
  const isHidden = (name) =>
    options.some((each) => each.name === name && !applies(each, options, typed));
  return Object.fromEntries(
    Object.entries(typed).filter(([name, text]) => text.trim() && !isHidden(name)),
  );
}

function usual(option, planned) {
  const given = [option.default ?? []].flat().join("") === "" ? null : option.default;
  const value = given ?? planned[option.name === "max_steps" ? "steps" : option.name];
  if (typeof value === "boolean") return value ? "yes" : "no";
  return typeof value === "number" ? figure(value) : (value ?? "automatic");
}

/** Errors name flags, and these buttons lead to the same settings in the form. */
export function shortcuts(options, failure) {
  const flags =
    `${failure?.message} ${failure?.details} ${failure?.hint}`.match(/--[a-z\d-]+/g) ?? [];
  const named = options.filter(
    ({ name }) => !ELSEWHERE.includes(name) && flags.includes(`--${name.replaceAll("_", "-")}`),
  );
  const visit = (name) => {
    const control = document.querySelector(`[name=${name}]`);
    control?.closest("details")?.setAttribute("open", "");
    control?.focus();
  };
  return (
    named.length > 0 &&
    h(
      "div.row",
      named.map(({ name }) => button(`Set “${capital(spaced(name))}”`, () => visit(name))),
    )
  );
}

/** A blank field shows what the dry run chose for it. */
export function settings(options, typed, set, planned) {
  const one = (option) => {
    const { name, choices, help } = option;
    const [value, changed] = [typed[name] ?? "", (text) => set(name, text)];
    const control = choices?.length
      ? select(
          [
            ["", `${usual(option, value ? {} : planned)} (default)`],
            ...choices
              .filter((each) => each !== option.default || each === value)
              .map((each) => [each, each]),
          ],
          value,
          changed,
          { name },
        )
      : input(value, changed, {
          name,
          placeholder: name === "reward" ? "" : usual(option, planned),
        });
    return h("div", { key: name }, field(capital(spaced(name)), control, help));
  };
  const offered = options.filter(
    (each) => !ELSEWHERE.includes(each.name) && applies(each, options, typed),
  );
  const rest = offered.filter((each) => !FIRST.includes(each.name));
  const changes = rest.filter((each) => typed[each.name]).length;
  const group = (title) =>
    h(
      "fieldset",
      h("legend", title),
      h("div.fields", rest.filter((each) => each.group === title).map(one)),
    );
  return [
    h(
      "div.fields",
      FIRST.map((name) => offered.find((each) => each.name === name)).map(
        (each) => each && one(each),
      ),
    ),
    folded(
      `More settings${changes ? ` (${changes} changed)` : ""}`,
      [...new Set(rest.map((each) => each.group))].map(group),
    ),
  ];
}
