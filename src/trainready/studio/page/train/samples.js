// Examples as the model will see them, with the trained tokens highlighted.

import { h } from "../lib/dom.js";
import { baseName, escapeControls, integer, joinPresent, plural } from "../lib/format.js";

function piece([text, isTrained]) {
  const escaped = escapeControls(text);
  return isTrained ? h("mark", escaped) : escaped;
}

function sample({ where, label, tokens, trained_tokens: trainedTokens, pieces }) {
  const source = joinPresent([baseName(where), label], ", ");
  const caption = `${source}: ${plural(tokens, "token")}, ${integer(trainedTokens)} trained`;
  return h("div.sample", h("small", caption), h("pre", { tabindex: 0 }, pieces.map(piece)));
}

export function sampleList(samples) {
  const legend = h("p.muted", "The loss is computed only on the ", h("mark", "marked"), " tokens.");
  return [legend, samples.map(sample)];
}
