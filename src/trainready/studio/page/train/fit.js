// The badges that say whether a model fits. The numbers come from the runtime's memory planner.

import { post } from "../lib/api.js";
import { badge } from "../lib/components.js";
import { h } from "../lib/dom.js";
import { integer, memorySize } from "../lib/format.js";

const PENDING_POLL_SECONDS = 1;
const SETTLED_POLL_SECONDS = 10;
const METHODS = { lora: "LoRA", qlora: "QLoRA" };
const PLACEMENTS = { device: "fits", host: "with offloading", disk: "from disk" };

/** Returns a `badge` within the form's limit on memory, and the `detail` or `reason` behind it. */
function verdict({ ways, available_bytes: availableBytes, problem }, maxMemory) {
  if (problem) return { badge: badge("no estimate"), reason: problem.message.replaceAll("`", "") };
  const limit = Math.min(availableBytes, maxMemory ?? Infinity);
  const way = ways.find(({ bytes }) => bytes <= limit);
  const bytes = way?.bytes ?? Math.min(...ways.map((each) => each.bytes));
  const detail = `from ${memorySize(bytes)}`;
  if (!way) return { badge: badge("too large", "bad"), detail };
  const tone = way.method === "lora" && way.placement === "device" ? "good" : "warning";
  return { badge: badge(`${METHODS[way.method]} ${PLACEMENTS[way.placement]}`, tone), detail };
}

/** Follows the planner's answers for the models that `currentNames` returns. */
export function fitEstimates(screen, form, currentNames) {
  const isPending = ({ models }) => Object.values(models).includes(null);
  const estimates = screen.derive(
    // The planner must not take memory from a run that is starting.
    () => currentNames().length > 0 && !form.isStarting && JSON.stringify(currentNames()),
    () => post("models/fit", { names: currentNames() }),
    (value) => (isPending(value) ? PENDING_POLL_SECONDS : SETTLED_POLL_SECONDS),
  );

  /** The chosen model's dry run knows the data and the settings, so its answer comes first. */
  function of(name) {
    const planned = name === form.values.model && form.dryRunResult();
    if (planned) {
      return { badge: planned.fits ? badge("fits", "good") : badge("does not fit", "bad") };
    }
    const answer = !estimates.error && estimates.value?.models[name];
    return answer ? verdict(answer, form.maxMemory()) : {};
  }

  function caption() {
    const { value, error } = estimates;
    if (error) return h("small", `No memory estimates: ${error.message.replaceAll("`", "")}.`);
    if (!value) return null;
    if (isPending(value)) return h("small", "Planning each model's memory…");
    const length = integer(value.assumed_length);
    return h(
      "small",
      `The least memory for rows of ${length} tokens, with default settings on an idle device.`,
    );
  }

  return { of, caption };
}
