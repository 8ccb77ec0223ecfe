// Views describe elements with `h`, and `render` changes only what differs, so focus and selection stay.
// A string is only ever a text node.

const SVG = "http://www.w3.org/2000/svg";
const LIVE = ["value", "checked"];
const described = new WeakMap();

class Description {
  constructor(tag, props, children) {
    Object.assign(this, { tag, props, children });
  }
}

/** h("p.quiet", {title: "optional"}, ...children). A changed `key` makes a new element. */
export function h(spec, ...children) {
  const [tag, ...classes] = spec.split(".");
  const props = children[0]?.constructor === Object ? children.shift() : {};
  return new Description(
    tag,
    { ...props, class: [...classes, props.class].filter(Boolean).join(" ") || null },
    children,
  );
}

export function render(parent, children) {
  let old = parent.firstChild;
  for (const child of [children].flat(Infinity)) {
    const node = child instanceof Description ? element(parent, old, child) : text(old, child);
    if (node !== old) old ? old.replaceWith(node) : parent.append(node);
    old = node.nextSibling;
  }
  while (old) {
    const next = old.nextSibling;
    old.remove();
    old = next;
  }
}

// What is left out keeps its place as empty text, so that its siblings keep theirs.
function text(old, value) {
  const data = value == null || value === false ? "" : String(value);
  if (!(old instanceof Text)) return new Text(data);
  if (old.data !== data) old.data = data;
  return old;
}

function element(parent, old, wanted) {
  const { tag, props, children } = wanted;
  const before = old && described.get(old);
  const fits = before?.tag === tag && before.props.key === props.key;
  const isSvg = tag === "svg" || parent.namespaceURI === SVG;
  const node = fits
    ? old
    : isSvg
      ? document.createElementNS(SVG, tag)
      : document.createElement(tag);
  const had = fits ? before.props : {};
  for (const name in { ...had, ...props })
    if (had[name] !== props[name]) set(node, name, props[name]);
  render(node, children);
  for (const name of LIVE)
    if (name in props && node[name] !== props[name]) node[name] = props[name];
  described.set(node, wanted);
  return node;
}

function set(node, name, value) {
  if (name === "key" || LIVE.includes(name)) return;
  if (name.startsWith("on"))
    node[name] = value && ((event) => void value(event)); // a `false` would cancel the event
  else if (value == null || value === false) node.removeAttribute(name);
  else node.setAttribute(name, value === true ? "" : value);
}
