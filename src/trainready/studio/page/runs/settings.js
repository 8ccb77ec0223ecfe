// The card with a run's settings.

import { card, codeBlock, collapsible, detailList } from "../lib/components.js";
import { h } from "../lib/dom.js";
import { decimal, memorySize } from "../lib/format.js";
import { viewUrl } from "../lib/screen.js";
import { optionLabel } from "../train/messages.js";

// Shown even at their defaults, since they say the most about a run.
const MAIN_OPTIONS = ["method", "rank", "batch_size", "learning_rate"];

/** Returns an option's value. For one that was left open, that is what the run chose. */
export function optionValue({ name, text, chosen }) {
  if (text) return name.endsWith("_memory") ? memorySize(Number(text)) : text;
  if (chosen == null) return "not set";
  const isFraction = typeof chosen === "number" && !Number.isInteger(chosen);
  return `${isFraction ? decimal(chosen) : chosen} (automatic)`;
}

function optionList(options) {
  return detailList(
    options.map((option) => [optionLabel(option.name), h("span.pre-wrap", optionValue(option))]),
  );
}

/** Returns a link to the Train form, filled in for another run like this one. */
function reuseLink(options) {
  const given = options.filter((option) => !option.is_default && option.name !== "output");
  const values = Object.fromEntries(given.map(({ name, text }) => [name, text]));
  return h("a.button", { href: viewUrl("train", values) }, "Use for a new run");
}

export function settingsCard({ options, command }) {
  const isMain = (option) => !option.is_default || MAIN_OPTIONS.includes(option.name);
  const others = options.filter((option) => !isMain(option));
  return card(
    ["Settings", reuseLink(options)],
    optionList(options.filter(isMain)),
    collapsible(`Left at their defaults (${others.length})`, optionList(others)),
    codeBlock("The same in a terminal", command),
  );
}
