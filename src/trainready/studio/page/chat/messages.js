// What the user can do with messages: send, stop, edit, regenerate, copy, and see their raw text.

import { StudioError } from "../lib/api.js";
import { COPIED_MILLISECONDS, copyText } from "../lib/clipboard.js";
import { button, errorBox } from "../lib/components.js";
import { h } from "../lib/dom.js";
import { icon } from "../lib/icons.js";
import { attachmentsOf } from "./attachments.js";
import { dropTarget, isBlank, messageForm, submitButton } from "./composer.js";
import { chatDraft } from "./drafts.js";

function iconButton(name, label, onPress, props = {}) {
  const common = { class: "plain square", "aria-label": label, title: label };
  return button(icon(name), onPress, { ...common, ...props });
}

export function messageControls(screen, conversation, setup, scrolling) {
  const attachments = attachmentsOf(screen);
  const newMessage = chatDraft("message", { text: "", attachments: [] });
  const shownRaw = new Set();
  let lastCopied = null;

  // `change` alters the conversation, and `command` is for all else. Each shows its last failure.
  const change = screen.action((work) => {
    command.error = null;
    return work();
  });
  const command = screen.action((work) => work());
  const canChange = () => conversation.canChange() && !change.busy;
  const canSubmit = (draft) => canChange() && !attachments.isBusy() && !isBlank(draft.value);

  function ask(message, turn, onSaved) {
    return change.run(() =>
      setup.sending((values) =>
        conversation.ask(message, values, turn, () => {
          onSaved();
          attachments.forgetFailures();
          scrolling.follow();
        }),
      ),
    );
  }

  function composer() {
    function send() {
      if (!canSubmit(newMessage)) return;
      const sent = newMessage.value;
      ask(sent, null, () => {
        // The user may have typed more meanwhile.
        const { text } = newMessage.value;
        newMessage.update({ text: text === sent.text ? "" : text, attachments: [] });
      });
    }
    const sendOrStop = conversation.isAnswering()
      ? button("Stop", () => command.run(conversation.stop), { key: "stop" })
      : submitButton("Send", send, canSubmit(newMessage));
    return messageForm(screen, newMessage, attachments, {
      label: "Message",
      placeholder: "Write a message",
      buttons: sendOrStop,
      onSubmit: send,
    });
  }

  // `part` is "question" or "answer".
  const editOf = (turn, part) => chatDraft(`edit.${conversation.value.id}.${turn.index}.${part}`);

  /** Draws the form in which a message is being edited, if it is. */
  function editor(turn, part) {
    const edit = editOf(turn, part);
    if (!edit.value) return null;
    function close() {
      edit.set(null);
      scrolling.focus();
      screen.redraw();
    }
    function submit() {
      if (!canSubmit(edit)) return;
      if (part === "question") ask(edit.value, turn.index, close);
      else change.run(() => conversation.editAnswer(turn.index, edit.value.text).then(close));
    }
    const buttons = [
      button("Cancel", close),
      submitButton(part === "question" ? "Ask again" : "Save", submit, canSubmit(edit)),
    ];
    const options = { label: `Edited ${part}`, buttons, onSubmit: submit, onCancel: close };
    return h(
      "div.editor",
      { class: `of-${part}` },
      messageForm(screen, edit, attachments, options),
      h("small.version-note", "The present version is kept, with all that follows it."),
    );
  }

  function editButton(turn, part, message) {
    function open() {
      editOf(turn, part).set(message);
      screen.drawNow();
      const form = screen.element.querySelector(`[data-turn="${turn.index}"] .of-${part}`);
      form.querySelector("textarea").focus({ preventScroll: true });
      form.scrollIntoView({ block: "nearest" });
    }
    return iconButton("edit", "Edit", open, { disabled: !conversation.canChange() });
  }

  function regenerateButton({ index, question, attachments: attached }) {
    const message = { text: question, attachments: attached };
    const regenerate = () => ask(message, index, scrolling.focus);
    return iconButton("again", "Regenerate", regenerate, { disabled: !conversation.canChange() });
  }

  function copyButton(key, text) {
    async function copy() {
      if (!(await copyText(text))) {
        const hint = "select the text, and copy it yourself";
        throw new StudioError({ message: "the browser does not let studio copy", hint });
      }
      const copied = { key };
      lastCopied = copied;
      setTimeout(() => {
        if (lastCopied === copied) lastCopied = null;
        screen.redraw();
      }, COPIED_MILLISECONDS);
    }
    const [name, label] = lastCopied?.key === key ? ["done", "Copied"] : ["copy", "Copy"];
    return iconButton(name, label, () => command.run(copy));
  }

  function rawButton(key) {
    function toggle() {
      if (!shownRaw.delete(key)) shownRaw.add(key);
      screen.redraw();
    }
    return iconButton("raw", "Raw text", toggle, { "aria-pressed": String(shownRaw.has(key)) });
  }

  function versionButtons({ index, version, versions }) {
    if (versions === 1) return null;
    function step(name, label, to) {
      const show = () => scrolling.holding(index, () => conversation.showVersion(index, to));
      const disabled = to < 0 || to >= versions || !conversation.canChange();
      return iconButton(name, label, () => change.run(show), { disabled });
    }
    return [
      step("previous", "Previous version", version - 1),
      h("small.number.version", `${version + 1} / ${versions}`),
      step("next", "Next version", version + 1),
    ];
  }

  function decide(call, allow) {
    scrolling.focus(); // the focused button is about to disappear
    command.run(() => conversation.decide(call, allow));
  }

  /** Draws what has failed. A lost connection fails both loading and actions, and is shown once. */
  function drawStatus(loadingError) {
    const errors = [change.error, command.error];
    const others = errors.filter((error) => error?.message !== loadingError?.message);
    return [others.map((error) => errorBox(error)), attachments.drawStatus()];
  }

  return {
    composer,
    dropTarget: dropTarget((files) => attachments.add(files, newMessage)),
    drawStatus,
    drawAttachments: (turn) => attachments.draw(turn.attachments, turn.index),
    isRaw: (key) => shownRaw.has(key),
    editor,
    editButton,
    regenerateButton,
    copyButton,
    rawButton,
    versionButtons,
    decide,
  };
}
