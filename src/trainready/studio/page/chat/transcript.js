// One turn of a conversation: the question, and the answer of one model or of two side by side.

import { badge, collapsible, errorBox, note, warningNotes } from "../lib/components.js";
import { h } from "../lib/dom.js";
import { integer, joinPresent, plural } from "../lib/format.js";
import { canvasButtons } from "./canvas.js";
import { markdown } from "./markdown.js";
import { toolCall } from "./tools.js";

function throughput(verb, tokens, tokensPerSecond) {
  if (!tokens) return null;
  const count = `${verb} ${plural(tokens, "token")}`;
  return tokensPerSecond ? `${count} at ${integer(tokensPerSecond)}/s` : count;
}

function speed(reply) {
  return joinPresent([
    throughput("read", reply.prompt_tokens, reply.prompt_tokens_per_second),
    throughput("wrote", reply.generated_tokens, reply.generated_tokens_per_second),
  ]);
}

/** Returns a mark and its explanation, unless the model has ended the answer by itself. */
function ending(turn, last) {
  if (last?.edited) return ["Edited", "You wrote this answer."];
  if (last?.finish === "length") {
    const limit = plural(last.generated_tokens, "token");
    return ["Cut off", `It reached the limit of ${limit}. Raise Max tokens, and regenerate.`];
  }
  if (last?.finish === "context") {
    return ["Cut off", "The context is full. Raise Context length, or start a new chat."];
  }
  // A reply has the finish reason "interrupted" until it is complete.
  if (last && last.finish !== "interrupted" && last.calls.length === 0) {
    return last.text.trim() ? null : ["Empty", "The model ended its answer without any text."];
  }
  const hasBegun = Boolean(last?.text || last?.reasoning || last?.calls.length);
  if (turn.stopped)
    return ["Stopped", hasBegun ? "This answer is incomplete." : "It had not begun."];
  if (turn.error) return hasBegun ? ["Cut off", "The error below ended it."] : null;
  return ["Cut off", "It was interrupted before its end."];
}

function endingMark(turn, last) {
  const [mark, explanation] = ending(turn, last) ?? [];
  if (!mark) return null;
  return h("p.ending", badge(mark, last?.edited ? "" : "warning"), " ", explanation);
}

/** Draws one reply. An answer has several replies if the model calls tools in between. */
function drawReply(reply, text, { isStreaming, hasCanvas, controls }) {
  const calls = reply.calls.map((call) => toolCall(call, isStreaming && controls.decide));
  return [
    reply.reasoning && collapsible("Reasoning", h("p.muted.pre-wrap", reply.reasoning)),
    text,
    hasCanvas && !isStreaming && canvasButtons(reply),
    h("div.stack", calls),
    reply.calls.length > 0 && h("small.speed", speed(reply)),
  ];
}

function drawAnswer(turn, side, context) {
  const { isStreaming, controls } = context;
  const replies = turn.answers[side];
  const last = replies.at(-1);
  const final = last?.calls.length === 0 ? last : null;
  const key = `${turn.index} ${side}`;
  const text = joinPresent(
    replies.map((reply) => reply.text),
    "\n\n",
  );
  const editor = side === "tuned" && controls.editor(turn, "answer");

  function drawText(reply) {
    if (editor && reply === final) return null;
    if (!controls.isRaw(key)) return h("div.markdown", markdown(reply.tree));
    return h("pre.raw", reply.raw || reply.text);
  }

  const actions = h(
    "div.actions",
    text && controls.copyButton(key, text),
    replies.some((reply) => reply.raw || reply.text) && controls.rawButton(key),
    side === "tuned" && final?.text && controls.editButton(turn, "answer", { text: final.text }),
    side === "tuned" && controls.regenerateButton(turn),
    h("small.speed", final && speed(final)),
  );
  return h(
    "div.answer",
    { class: side },
    h("h2", side === "base" ? "Base model" : turn.model),
    replies.map((reply) => drawReply(reply, drawText(reply), context)),
    isStreaming && !last?.text && !last?.calls.length && h("p.muted", "…"),
    !isStreaming && endingMark(turn, last),
    editor || actions,
  );
}

function drawQuestion(turn, controls) {
  const { index, question, attachments } = turn;
  const actions = h(
    "div.actions",
    controls.versionButtons(turn),
    question && controls.copyButton(`${index} question`, question),
    controls.editButton(turn, "question", { text: question, attachments }),
  );
  return h(
    "div.asked",
    controls.drawAttachments(turn),
    question && h("p.question.pre-wrap", question),
    actions,
  );
}

/** Shows the system prompt where it begins to apply, and where it changes. */
function systemPrompt({ system }, previous) {
  if (system === null || system === (previous?.system ?? "")) return null;
  if (!system) return h("p.system", "No system prompt from here on.");
  return h("p.system.pre-wrap", h("b", "System prompt: "), system);
}

/** Draws a turn. `context` has `isStreaming`, `hasCanvas`, the `previous` turn and `controls`. */
export function drawTurn(turn, context) {
  const { index, answers, forgotten, warnings, error } = turn;
  const sides = ["tuned", "base"].filter((side) => side in answers);
  const columns = sides.map((side) => drawAnswer(turn, side, context));
  const dropped = forgotten === 1 ? "question was" : `${integer(forgotten)} questions were`;
  return h(
    "article.turn",
    { key: index, "data-turn": index },
    systemPrompt(turn, context.previous),
    context.controls.editor(turn, "question") ?? drawQuestion(turn, context.controls),
    h("div.stack", warningNotes(warnings)),
    forgotten > 0 && note(`The first ${dropped} left out, to fit the context.`),
    h("div.answers", { class: sides.length > 1 && "two" }, columns),
    errorBox(error),
  );
}
