// Examples as the model will see them, with the trained tokens marked.

import { h } from "../lib/dom.js";
import { baseName, some, visible, whole } from "../lib/format.js";

const sample = ({ where, label, tokens, trained_tokens: trained, pieces }) =>
  h(
    "div.sample",
    h(
      "small",
      `${[baseName(where), label].filter(Boolean).join(", ")}: ${some(tokens, "token")}, ${whole(trained)} trained`,
    ),
    h(
      "pre",
      { tabindex: 0 },
      pieces.map(([text, isTrained]) => (isTrained ? h("mark", visible(text)) : visible(text))),
    ),
  );

export const samples = (list) => [
  h(
    "p.quiet",
    "The model learns to write what is ",
    h("mark", "marked"),
    ", and only reads the rest.",
  ),
  list.map(sample),
];
