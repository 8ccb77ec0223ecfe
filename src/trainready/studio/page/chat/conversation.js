// The open conversation: keeps a window of its turns up to date, and sends changes to the server.

import { get, post } from "../lib/api.js";
import { viewUrl } from "../lib/screen.js";

const STREAM_POLL_SECONDS = 0.08;
const IDLE_POLL_SECONDS = 3;
const PAGE_TURNS = 20;
const NEW_CHAT = { id: null, setup: {}, turns: [], count: 0, first: 0, end: 0, version: 0 };

/** Asks for what has changed in the turns that the page has. At the end, the window grows. */
function changesSince({ first, end, count, version, revision }) {
  return { first, ...(end < count && { end }), seen: version, revision };
}

/**
 * Opens the conversation `id`, or a new one, at `firstTurn` or else at its end. It is a resource of
 * `screen.poll` with more methods. `onChange` is called when a turn has been added or finished.
 */
export function openConversation(screen, id, firstTurn, onChange) {
  let range = firstTurn === null ? {} : { first: firstTurn, end: firstTurn + PAGE_TURNS };

  // This is long polling: during an answer, the server responds once it has a newer version.
  // Version 0 means that no answer is in progress.
  async function load(previous) {
    if (!id) return NEW_CHAT;
    const asked = range;
    const isSameRange = previous?.range === asked;
    const query = isSameRange ? changesSince(previous) : asked;
    const update = await get("chat", { id, ...query }, screen.signal);
    const isSameRevision = previous?.revision === update.revision;
    if (previous && (!isSameRevision || (previous.version && !update.version))) onChange();
    const known = isSameRange && isSameRevision ? previous.turns : [];
    const kept = known.filter((turn) => turn.index < update.count - 1);
    return { ...update, id, range: asked, turns: [...kept, ...update.turns] };
  }

  const conversation = screen.poll(load, ({ version }) => {
    if (!id) return null;
    return version && !conversation.error ? STREAM_POLL_SECONDS : IDLE_POLL_SECONDS;
  });

  const place = (turn) => ({ turn, revision: conversation.value.revision });

  function show(newRange) {
    range = newRange;
    return conversation.refresh();
  }

  /** Shows the conversation's new end, with the earlier turns that are on the page if they lead to it. */
  function showEnd(changedTurn) {
    const { first, end } = conversation.value;
    return show(changedTurn <= end ? { first: Math.max(first, changedTurn - 2 * PAGE_TURNS) } : {});
  }

  return Object.assign(conversation, {
    isAnswering: () => Boolean(conversation.value?.version),
    canChange: () => conversation.value?.id === id && !conversation.isAnswering(),

    /**
     * Sends a message. With `turn`, it starts a new version of the conversation there. `onSaved` is
     * called as soon as the server has the message.
     */
    async ask({ text, attachments }, setup, turn, onSaved) {
      const replacing = turn === null ? null : place(turn);
      ({ id } = await post("chat", { id, question: text, attachments, setup, replacing }));
      if (!screen.signal.aborted) history.replaceState(null, "", viewUrl("chat", { id }));
      onSaved();
      await showEnd(turn ?? conversation.value.count);
    },
    async editAnswer(turn, text) {
      await post("chat/answer", { id, place: place(turn), text });
      await showEnd(turn);
    },
    async showVersion(turn, version) {
      await post("chat/version", { id, place: place(turn), version });
      await show({ first: conversation.value.first, end: turn + PAGE_TURNS });
    },
    showEarlier() {
      const { first, end } = conversation.value;
      return show({ first: Math.max(first - PAGE_TURNS, 0), end });
    },
    showLater() {
      const { first, end } = conversation.value;
      return show({ first, end: end + PAGE_TURNS });
    },
    showLatest: () => show({}),
    stop: () => post("chat/stop", { id }),
    decide: (call, allow) => post("chat/consent", { id, call, allow }),
  });
}
