// The form in which a message is written, for a new one and for an edit.

import { button } from "../lib/components.js";
import { h } from "../lib/dom.js";
import { icon } from "../lib/icons.js";

// An on-screen keyboard has no Shift+Enter, so there Enter must start a new line.
const enterSends = () => !matchMedia("(pointer: coarse)").matches;

export const isBlank = ({ text, attachments }) => !text.trim() && !attachments?.length;

/** Returns the handlers with which an element takes dropped files. */
export function dropTarget(onFiles) {
  return {
    ondrop(event) {
      if (event.dataTransfer.files.length === 0) return;
      event.preventDefault();
      event.stopPropagation();
      onFiles([...event.dataTransfer.files]);
    },
  };
}

function attachButton(onFiles) {
  const picker = h("input", {
    type: "file",
    multiple: true,
    hidden: true,
    onchange({ target }) {
      onFiles([...target.files]);
      target.value = ""; // so that the same file can be chosen again
    },
  });
  const props = {
    type: "button",
    "aria-label": "Attach",
    title: "Attach a picture or a text file",
    onclick: ({ currentTarget }) => currentTarget.previousSibling.click(),
  };
  return [picker, h("button.square", props, icon("attach"))];
}

/**
 * Draws the form for a draft `{text, attachments}`. A draft without that list takes no files.
 * `buttons` follow the text field, and `onCancel` is what Escape does.
 */
export function messageForm(screen, draft, attachments, options) {
  const { label, placeholder, buttons, onSubmit, onCancel } = options;
  const { text, attachments: attached } = draft.value;
  const onFiles = (files) => attachments.add(files, draft);

  function remove({ file }) {
    draft.update({ attachments: draft.value.attachments.filter((each) => each.file !== file) });
    screen.redraw();
  }

  function onpaste(event) {
    // Office programs put a picture of the copied text beside the text itself.
    const { files, types } = event.clipboardData;
    if (files.length === 0 || (types.includes("text/plain") && types.includes("text/html"))) return;
    event.preventDefault();
    onFiles([...files]);
  }

  const field = h("textarea", {
    "aria-label": label,
    placeholder,
    title: "Enter sends; Shift+Enter starts a new line",
    rows: 1,
    value: text,
    onpaste: attached && onpaste,
    oninput({ target }) {
      draft.update({ text: target.value });
      screen.drawNow();
    },
    onkeydown(event) {
      if (event.isComposing) return;
      if (event.key === "Escape") onCancel?.();
      if (event.key === "Enter" && !event.shiftKey && enterSends()) {
        event.preventDefault();
        onSubmit();
      }
    },
  });
  return h(
    "div.composer",
    attached ? dropTarget(onFiles) : {},
    attached && attachments.draw(attached, label, remove),
    attached && attachButton(onFiles),
    field,
    h("div.row", buttons),
  );
}

export const submitButton = (text, onSubmit, isEnabled) =>
  button(text, onSubmit, { class: "primary", disabled: !isEnabled });
