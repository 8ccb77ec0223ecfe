// Rewrites trainready's messages for the form: flags become the names of its controls, and each
// error is given the field that it is about.

import { sentence } from "../lib/components.js";
import { h } from "../lib/dom.js";
import { baseName, capitalize, withSpaces } from "../lib/format.js";
import { sourcesOf } from "./values.js";

const LABELS = { fp8: "FP8", rslora: "rsLoRA", vllm: "vLLM", reward: "Rewards" };
const VERBS = { pass: "set", add: "set", "leave out": "clear" };
const FLAGS_IN_TEXT = /(?:\b(pass|add|leave out) )?`(--[a-z][^`]*)`/g;
const PLACEHOLDER = /^[A-Z]{1,8}([.:=]\w+)*$/; // as in `--output DIR`

export const optionLabel = (name) => LABELS[name] ?? capitalize(withSpaces(name));
export const roleLabel = capitalize;

/** Parses `--a 1 --no-b` into options with values. Returns null if the form lacks one of them. */
function parseFlags(text, options) {
  const flags = text.split(/ (?=--[a-z])/).map((part) => {
    const [, negation, flag, given = ""] = part.match(/^--(no-)?(\S+)(?: (.*))?/s);
    const option = options.find(({ name }) => name === flag.replaceAll("-", "_"));
    const value = negation ? "no" : given.replace(/^'(.*)'$/s, "$1");
    return option && { option, value: PLACEHOLDER.test(value) ? "" : value };
  });
  return flags.every(Boolean) ? flags : null;
}

function describeRoles(entries) {
  if (!entries) return "“Columns”";
  const roles = entries.split(",").map((entry) => {
    const [, role, column] = entry.match(/^([^=]*)=?(.*)/s);
    const label = `“${roleLabel(role)}”`;
    return !column || PLACEHOLDER.test(column) ? label : `${label} for \`${column}\``;
  });
  return `the ${roles.length > 1 ? "roles" : "role"} ${roles.join(" and ")}`;
}

function describeFlag({ option, value }, isSetting) {
  if (option.name === "columns") return describeRoles(value);
  const label = optionLabel(option.name);
  if (!isSetting) return value ? `“${label}: ${value}”` : `“${label}”`;
  const setting = value || (option.choices?.includes("yes") ? "yes" : "");
  return setting ? `“${label}” to ${setting}` : `“${label}”`;
}

/** Replaces the flags in a message. Whole commands, such as `trainready verify`, stay as they are. */
export function reword(text, options) {
  return (text ?? "").replace(FLAGS_IN_TEXT, (whole, verb, span) => {
    const flags = parseFlags(span, options);
    if (!flags) return whole;
    const controls = flags.map((flag) => describeFlag(flag, VERBS[verb] === "set")).join(" and ");
    return verb ? `${VERBS[verb]} ${controls}` : controls;
  });
}

/** Returns the names of the options whose flags the texts mention, in that order. */
export function mentionedOptions(texts, options) {
  const spans = [...texts.join(" ").matchAll(FLAGS_IN_TEXT)];
  const flags = spans.flatMap(([, , span]) => parseFlags(span, options) ?? []);
  return flags.map(({ option }) => option.name);
}

function mentionsPath(message, path) {
  const name = baseName(path.trim().replace(/[/\\]+$/, ""));
  const escaped = name.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&");
  return name !== "" && new RegExp(`(^|[\`/\\\\]|in )${escaped}($|[\`/,: ])`).test(message);
}

/** Returns the option that an error is about, or undefined if it is about none. */
function fieldOf({ message, hint }, options, values) {
  // A message names the method mostly to say what that method needs.
  const inMessage = mentionedOptions([message], options);
  const inHint = mentionedOptions([hint], options);
  const isNotMethod = (name) => name !== "method";
  if (inMessage.some(isNotMethod)) return inMessage.find(isNotMethod);
  if (inHint[0] === "output") return "output";
  if (sourcesOf(values).some((source) => mentionsPath(message, source))) return "data";
  if (mentionsPath(message, values.model)) return "model";
  return inHint.find(isNotMethod) ?? inMessage[0];
}

/** Returns an error in the form's words, with its `field` and the `remedies` that it mentions. */
export function formError(error, options, values, field = fieldOf(error, options, values)) {
  const { message, details, hint } = error;
  return {
    field,
    remedies: mentionedOptions([message, details, hint], options),
    message: reword(message, options),
    details: reword(details, options),
    hint: reword(hint, options),
  };
}

const errorId = (name) => `error-${name}`;

/** Returns the props that tie a control to its error. */
export function invalidProps(name, error) {
  return { "aria-invalid": error && "true", "aria-describedby": error && errorId(name) };
}

/** Draws an error beside its field. */
export function fieldError(error) {
  if (!error) return null;
  const { field, message, details, hint } = error;
  return h(
    "div.field-error",
    { id: errorId(field), role: "alert" },
    h("strong", sentence(message)),
    details && h("pre", details),
    hint && h("p", hint.startsWith("trainready ") ? h("code", hint) : sentence(hint)),
  );
}
