// Draws Markdown that the server has parsed. A node is a string or [tag, attributes, ...children].

import { codeBlock } from "../lib/components.js";
import { h } from "../lib/dom.js";

// These tags are drawn without attributes. Any unknown tag becomes a <span>.
const SIMPLE_TAGS = new Set(
  "p ul li blockquote em strong s code br hr thead tbody tr th td".split(" "),
);

function drawNode(node) {
  if (typeof node === "string") return node;
  const [tag, attributes, ...childNodes] = node;
  const children = childNodes.map(drawNode);

  if (SIMPLE_TAGS.has(tag)) return h(tag, children);
  if (tag === "pre") return codeBlock(attributes.language, children);
  if (tag === "ol") return h("ol", { start: attributes.start }, children);
  if (tag === "table") return h("div.scrollable", h("table", children));
  if (tag === "a") {
    const { href } = attributes;
    return h("a", { href, title: href, target: "_blank", rel: "noreferrer" }, children);
  }
  if (/^h\d$/.test(tag)) {
    const level = Math.min(Number(tag[1]) + 2, 6); // the page itself uses h1 and h2
    return h(`h${level}`, children);
  }
  return h("span", { class: attributes.class && `token-${attributes.class}` }, children);
}

const drawn = new WeakMap(); // so that typing does not describe every answer again

export function markdown(tree) {
  if (!drawn.has(tree)) drawn.set(tree, tree.map(drawNode));
  return drawn.get(tree);
}
