// One turn of a conversation: the question, and the answer of one model or of two side by side.

import { collapsible, errorBox, note, warningNotes } from "../lib/components.js";
import { h } from "../lib/dom.js";
import { integer, joinPresent, plural } from "../lib/format.js";
import { markdown } from "./markdown.js";
import { toolCall } from "./tools.js";

const FINISH_REMARKS = {
  length: "stopped at Max tokens; see Options",
  context: "stopped, because the context is full",
  interrupted: "stopped",
};

function throughput(verb, tokens, tokensPerSecond) {
  if (!tokens) return null;
  const count = `${verb} ${plural(tokens, "token")}`;
  return tokensPerSecond ? `${count} at ${integer(tokensPerSecond)}/s` : count;
}

/** Draws one reply. An answer has several replies if the model calls tools in between. */
function drawReply(reply, { isStreaming, decide }) {
  // A reply has the finish reason "interrupted" until it is complete.
  const isUnfinished = isStreaming && reply.finish === "interrupted";
  const remarks = joinPresent([
    throughput("read", reply.prompt_tokens, reply.prompt_tokens_per_second),
    throughput("wrote", reply.generated_tokens, reply.generated_tokens_per_second),
    !isUnfinished && FINISH_REMARKS[reply.finish],
  ]);
  const calls = reply.calls.map((call) => toolCall(call, isStreaming && decide));
  return [
    reply.reasoning && collapsible("Reasoning", h("p.muted.pre-wrap", reply.reasoning)),
    h("div.markdown", markdown(reply.tree)),
    h("div.stack", calls),
    h("small.speed", remarks),
  ];
}

function drawAnswer(side, replies, model, context) {
  const last = replies.at(-1);
  const isWaiting = context.isStreaming && !last?.text && !last?.calls.length;
  return h(
    "div.answer",
    { class: side },
    h("h2", side === "base" ? "Base model" : model),
    replies.map((reply) => drawReply(reply, context)),
    isWaiting && h("p.muted", "…"),
  );
}

/** Draws a turn. `context` has `isStreaming`, and `decide` for tool calls that need consent. */
export function drawTurn({ question, model, answers, forgotten, warnings, error }, context) {
  const sides = Object.entries(answers);
  const hasAnswers = context.isStreaming || sides.some(([, replies]) => replies.length > 0);
  const columns = sides.map(([side, replies]) => drawAnswer(side, replies, model, context));
  const dropped = plural(forgotten, "question");
  return h(
    "article.turn",
    h("p.question.pre-wrap", question),
    h("div.stack", warningNotes(warnings)),
    forgotten > 0 && note(`The first ${dropped} no longer fit the context, and were left out.`),
    hasAnswers && h("div.answers", { class: sides.length > 1 && "two" }, columns),
    errorBox(error),
  );
}
