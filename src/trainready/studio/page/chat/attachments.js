// Attaches pictures and text files to a message, and shows them.

import { get, post } from "../lib/api.js";
import { button, errorBox, loading, removeButton, whenLoaded } from "../lib/components.js";
import { h } from "../lib/dom.js";
import { icon } from "../lib/icons.js";
import { attachmentContent } from "./files.js";

const isPicture = ({ file }) => !file.endsWith(".txt");

export function attachmentsOf(screen) {
  const contents = new Map(); // by stored file, which never changes
  const opened = new Set();
  let uploads = []; // one action for each file, so that each failure keeps its reason
  let queue = Promise.resolve();

  async function upload(file, draft) {
    const content = await attachmentContent(file);
    const added = await post("chat/attachment", { name: file.name, content });
    if (!draft.value) return; // the edit has been cancelled meanwhile
    const others = draft.value.attachments.filter((each) => each.file !== added.file);
    draft.update({ attachments: [...others, added] });
  }

  /** Stores the files in their order, and adds them to a draft message. */
  function add(files, draft) {
    forgetFailures();
    for (const file of files) {
      const earlier = queue;
      const action = screen.action(() => earlier.then(() => upload(file, draft)));
      uploads.push(action);
      queue = action.run();
    }
  }

  function forgetFailures() {
    uploads = uploads.filter((action) => action.busy);
  }

  function contentOf({ file, name }) {
    if (!contents.has(file)) {
      const load = async () => (await get("chat/attachment", { file, name })).content;
      contents.set(file, screen.poll(load));
    }
    return contents.get(file);
  }

  function drawOne(attachment, place, onRemove) {
    const { file, name } = attachment;
    const key = `${place} ${file}`;
    const isOpen = opened.has(key);
    const toggle = () => {
      if (!opened.delete(key)) opened.add(key);
      screen.redraw();
    };
    const content = (isOpen || isPicture(attachment)) && contentOf(attachment);
    const face =
      isPicture(attachment) && !content.error
        ? h("img", { src: content.value, alt: name })
        : [icon("file"), h("span", name)];
    const hasDetails = isOpen && (!isPicture(attachment) || content.error);
    return h(
      "li.attachment",
      { key: file, class: isOpen && "open" },
      button(face, toggle, { title: name, "aria-expanded": String(isOpen) }),
      onRemove && removeButton(`Remove ${name}`, () => onRemove(attachment)),
      hasDetails && whenLoaded(content, (text) => h("pre.log", { tabindex: 0 }, text)),
    );
  }

  /** Draws a message's attachments. `place` tells apart two messages that have the same file. */
  function draw(attachments, place, onRemove = null) {
    const items = attachments.map((each) => drawOne(each, place, onRemove));
    return h("ul.attachments", items);
  }

  const isBusy = () => uploads.some((action) => action.busy);
  const drawStatus = () => [
    uploads.map((action) => errorBox(action.error)),
    isBusy() && loading("Attaching"),
  ];

  return { add, draw, drawStatus, forgetFailures, isBusy };
}
