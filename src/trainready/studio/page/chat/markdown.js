// Elements from the server's tree of Markdown: strings, and [tag, attributes, ...children].

import { h } from "../lib/dom.js";
import { codeBlock } from "../lib/parts.js";

const PLAIN = new Set("p ul li blockquote em strong s code br hr thead tbody tr th td".split(" "));

function node(given) {
  if (typeof given === "string") return given;
  const [tag, attributes, ...rest] = given;
  const children = rest.map(node);
  if (tag === "pre") return codeBlock(attributes.language, children);
  if (tag === "a")
    return h(
      "a",
      { href: attributes.href, title: attributes.href, target: "_blank", rel: "noreferrer" },
      children,
    );
  if (tag === "ol") return h("ol", { start: attributes.start }, children);
  if (tag === "table") return h("div.scrolls", h("table", children));
  if (/^h\d$/.test(tag)) return h(`h${Math.min(Number(tag[1]) + 2, 6)}`, children); // beneath the page's own
  return PLAIN.has(tag)
    ? h(tag, children)
    : h("span", { class: attributes.class && `token-${attributes.class}` }, children);
}

export const markdown = (tree) => tree.map(node);
