// Examples as the model will see them, with the trained tokens highlighted.

import { h } from "../lib/dom.js";
import { baseName, escapeControls, integer, joinPresent, plural } from "../lib/format.js";

function piece([text, isTrained], images) {
  const escaped = escapeControls(text);
  const isImage = images.some(({ marker }) => marker === text);
  if (isImage) return h("span.image-place", escaped);
  return isTrained ? h("mark", escaped) : escaped;
}

function sample({ where, label, tokens, trained_tokens: trainedTokens, pieces, images = [] }) {
  const source = joinPresent([baseName(where), label], ", ");
  const caption = `${source}: ${plural(tokens, "token")}, ${integer(trainedTokens)} trained`;
  const text = pieces.map((each) => piece(each, images));
  return h("div.sample", h("small", caption), h("pre", { tabindex: 0 }, text));
}

function legend(method) {
  const marked = h("mark", "marked");
  if (method === "orpo") {
    return [
      "ORPO compares the ",
      marked,
      " tokens. Its SFT term also trains the chosen example's prompt.",
    ];
  }
  if (method === "grpo")
    return "The loss is computed on the answers that the model writes to these prompts.";
  return ["The loss is computed only on the ", marked, " tokens."];
}

export function sampleList(samples, method) {
  return [h("p.muted", legend(method)), samples.map(sample)];
}
