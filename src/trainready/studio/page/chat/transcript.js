// One question with its answers, the base model's beside the tuned one's where both were asked.

import { h } from "../lib/dom.js";
import { some, whole } from "../lib/format.js";
import { folded, note, problem } from "../lib/parts.js";
import { markdown } from "./markdown.js";
import { toolCall } from "./tools.js";

const CUT = {
  length: "cut at the longest answer; see Options",
  context: "cut, as the context is full",
  interrupted: "stopped",
};

const rate = (verb, tokens, speed) =>
  tokens > 0 && `${verb} ${some(tokens, "token")}${speed ? ` at ${whole(speed)}/s` : ""}`;

function step(said, { isOpen, decide }) {
  const remarks = [
    rate("read", said.prompt_tokens, said.prompt_tokens_per_second),
    rate("wrote", said.generated_tokens, said.generated_tokens_per_second),
    !(isOpen && said.finish === "interrupted") && CUT[said.finish],
  ];
  return [
    said.reasoning && folded("Reasoning", h("p.quiet.typed", said.reasoning)),
    h("div.markdown", markdown(said.tree)),
    h(
      "div.stack",
      said.calls.map((call) => toolCall(call, isOpen && decide)),
    ),
    h("small.speed", remarks.filter(Boolean).join(" · ")),
  ];
}

export function turn({ question, model, answers, forgotten, warnings, error }, context) {
  const sides = Object.entries(answers);
  const answer = ([side, steps]) =>
    h(
      "div.answer",
      { class: side },
      h("h2", side === "base" ? "Base model" : model),
      steps.map((said) => step(said, context)),
      context.isOpen && !steps.at(-1)?.text && !steps.at(-1)?.calls.length && h("p.quiet", "…"),
    );
  return h(
    "article.turn",
    h("p.question.typed", question),
    h(
      "div.stack",
      warnings.map((text) => note(text)),
    ),
    forgotten > 0 &&
      note(
        `The first ${some(forgotten, "question")} no longer fit the context, and were left out.`,
      ),
    (context.isOpen || sides.some(([, steps]) => steps.length)) &&
      h("div.answers", { class: sides.length > 1 && "two" }, sides.map(answer)),
    problem(error),
  );
}
