// A minimal virtual DOM. Views describe elements with `h`, and `render` changes only what differs,
// which preserves focus and selection. Strings always become text nodes, and never HTML.

const SVG_NAMESPACE = "http://www.w3.org/2000/svg";
// The user changes these, so they are set as DOM properties rather than as attributes.
const INPUT_PROPERTIES = ["value", "checked"];
const lastRendered = new WeakMap(); // the VirtualElement of each DOM element

class VirtualElement {
  constructor(tag, props, children) {
    Object.assign(this, { tag, props, children });
  }
}

/**
 * Describes an element, as in `h("p.muted", {title: "optional props"}, ...children)`.
 * Children that are null or false are left out. A changed `key` prop creates a new DOM element.
 */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const hasProps = children[0]?.constructor === Object;
  const props = hasProps ? children.shift() : {};
  const className = [...classes, props.class].filter(Boolean).join(" ");
  return new VirtualElement(tag, { ...props, class: className || null }, children);
}

/** Updates the children of the DOM element `parent` to match `children`. */
export function render(parent, children) {
  let old = parent.firstChild;
  for (const child of [children].flat(Infinity)) {
    const node =
      child instanceof VirtualElement ? renderElement(parent, old, child) : renderText(old, child);
    if (!old) parent.append(node);
    else if (node !== old) old.replaceWith(node);
    old = node.nextSibling;
  }
  while (old) {
    const next = old.nextSibling;
    old.remove();
    old = next;
  }
}

function renderText(old, value) {
  // A child that is left out becomes empty text, so that its siblings keep their positions.
  const data = value == null || value === false ? "" : String(value);
  if (!(old instanceof Text)) return new Text(data);
  if (old.data !== data) old.data = data;
  return old;
}

function createElement(parent, tag) {
  const isSvg = tag === "svg" || parent.namespaceURI === SVG_NAMESPACE;
  return isSvg ? document.createElementNS(SVG_NAMESPACE, tag) : document.createElement(tag);
}

function renderElement(parent, old, virtual) {
  const { tag, props, children } = virtual;
  const previous = old && lastRendered.get(old);
  if (previous === virtual) return old; // a view may keep a large description that has not changed
  const canReuse = previous?.tag === tag && previous.props.key === props.key;
  const node = canReuse ? old : createElement(parent, tag);
  const oldProps = canReuse ? previous.props : {};

  for (const name in { ...oldProps, ...props }) {
    if (oldProps[name] !== props[name]) setProp(node, name, props[name]);
  }
  render(node, children);
  // After the children, because a <select> can take a value only once it has that option.
  for (const name of INPUT_PROPERTIES) {
    if (name in props && node[name] !== props[name]) node[name] = props[name];
  }
  lastRendered.set(node, virtual);
  return node;
}

function setProp(node, name, value) {
  if (name === "key" || INPUT_PROPERTIES.includes(name)) return;
  if (name.startsWith("on")) {
    // Discard the handler's result, because returning false would cancel the event.
    node[name] = value && ((event) => void value(event));
  } else if (value == null || value === false) {
    node.removeAttribute(name);
  } else {
    node.setAttribute(name, value === true ? "" : value);
  }
}
