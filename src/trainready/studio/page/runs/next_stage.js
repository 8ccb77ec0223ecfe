// The card that opens the Train form for a later stage, which goes on from a finished run.

import { card, field, select } from "../lib/components.js";
import { h } from "../lib/dom.js";
import { viewUrl } from "../lib/screen.js";

const METHODS = {
  dpo: ["DPO", "Learns from pairs of a chosen and a rejected answer."],
  kto: ["KTO", "Learns from answers that are labelled as good or bad."],
  orpo: ["ORPO", "Learns from pairs too, with no reference model."],
  grpo: ["GRPO", "Learns from a reward for its own answers to your prompts."],
  lora: ["LoRA", "Learns from more examples."],
  qlora: ["QLoRA", "Learns from more examples, on 4-bit weights."],
  full: ["Full fine-tuning", "Trains all weights on more examples."],
};
const METHODS_WITH_FOUR_BIT_OPTION = ["dpo", "kto", "orpo", "grpo"];

/** Returns a function that draws the card. */
export function nextStageCard(screen) {
  let method = "dpo";
  const choices = Object.entries(METHODS).map(([name, [title]]) => [name, title]);

  function setMethod(value) {
    method = value;
    screen.drawNow();
  }

  return (run) => {
    const values = { model: run.folder, method };
    // A later stage does not inherit this, and might not fit without it.
    if (run.plan.four_bit && METHODS_WITH_FOUR_BIT_OPTION.includes(method)) values.four_bit = "yes";
    return card(
      "Train further",
      h("p.muted", "A new run starts from what this one has learned. This one stays as it is."),
      field("Next method", select(choices, method, setMethod), METHODS[method][1]),
      h("div.row", h("a.button", { href: viewUrl("train", values) }, "Go on from this run")),
    );
  };
}
