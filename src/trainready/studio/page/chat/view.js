// The Chat view: the open conversation, next to the list of saved ones.

import { get, post } from "../lib/api.js";
import {
  button,
  emptyState,
  errorBox,
  loading,
  pageHeader,
  primaryLink,
  whenLoaded,
} from "../lib/components.js";
import { h } from "../lib/dom.js";
import { viewUrl } from "../lib/screen.js";
import { loadDraft, saveDraft } from "../lib/storage.js";
import { savedChats } from "./saved.js";
import { chatSetup } from "./setup.js";
import { drawTurn } from "./transcript.js";

const STREAM_POLL_SECONDS = 0.08;
const ERROR_POLL_SECONDS = 3;
const AUTO_SCROLL_MARGIN_PIXELS = 60;

const draft = () => loadDraft("message") ?? "";

export function chatView(screen, query) {
  let id = query.get("id");
  let autoScroll = true;
  const setup = chatSetup(screen, query.get("model"));
  const saved = savedChats(screen);

  // This is long polling: the server responds once it has a newer version, and sends only the turns
  // from `first` on. Version 0 means that the answer is complete.
  async function loadConversation(previous) {
    if (!id) return { turns: [], version: 0 };
    const knownTurns = previous?.turns ?? [];
    const first = Math.max(knownTurns.length - 1, 0);
    const update = await get("chat", { id, seen: previous?.version ?? 0, first }, screen.signal);
    if (!previous) setup.restore(update.setup);
    if (!update.version) saved.refresh();
    return { ...update, turns: [...knownTurns.slice(0, first), ...update.turns] };
  }

  const conversation = screen.poll(loadConversation, ({ version }) => {
    if (!version) return null;
    return conversation.error ? ERROR_POLL_SECONDS : STREAM_POLL_SECONDS;
  });
  const isAnswering = () => Boolean(conversation.value?.version);

  const send = screen.action(async () => {
    const question = draft();
    if (!question.trim() || isAnswering()) return;
    const response = await post("chat", { id, question, setup: setup.value() });
    id = response.id;
    if (draft() === question) saveDraft("message", ""); // unless the user has typed more meanwhile
    autoScroll = true;
    if (!screen.signal.aborted) history.replaceState(null, "", viewUrl("chat", { id }));
    saved.refresh();
    await conversation.refresh();
  });
  const command = screen.action((name, fields) => post(`chat/${name}`, { id, ...fields }));

  const transcriptElement = () => screen.element.querySelector(".transcript");

  function decide(call, allow) {
    // The focused button is about to disappear, so move the focus first.
    transcriptElement().focus({ preventScroll: true });
    command.run("consent", { call, allow });
  }

  function onscroll({ target }) {
    const distanceToEnd = target.scrollHeight - target.scrollTop - target.clientHeight;
    autoScroll = distanceToEnd < AUTO_SCROLL_MARGIN_PIXELS;
  }

  screen.afterDraw = () => {
    if (autoScroll) transcriptElement()?.scrollTo(0, 1e9);
  };

  function composer() {
    const onsubmit = (event) => {
      event.preventDefault();
      send.run();
    };
    const messageBox = h("textarea", {
      "aria-label": "Message",
      placeholder: "Write a message",
      title: "Enter sends; Shift+Enter starts a new line",
      rows: 1,
      value: draft(),
      oninput({ target }) {
        saveDraft("message", target.value);
        screen.drawNow();
      },
      onkeydown(event) {
        if (event.key === "Enter" && !event.shiftKey && !event.isComposing) onsubmit(event);
      },
    });
    const sendOrStop = isAnswering()
      ? button("Stop", () => command.run("stop"), { key: "stop" })
      : button("Send", send.run, { class: "primary", disabled: !draft().trim() });
    return h("form.composer", { onsubmit }, messageBox, sendOrStop);
  }

  function transcript({ turns, stage }) {
    const drawnTurns = turns.map((turn, index) => {
      const isStreaming = isAnswering() && index === turns.length - 1;
      return drawTurn(turn, { isStreaming, decide });
    });
    const invitation = emptyState(
      "Ask your model something",
      h("p", "Conversations are saved on this machine."),
    );
    return [turns.length > 0 ? drawnTurns : invitation, isAnswering() && stage && loading(stage)];
  }

  function content({ runs, files }) {
    const hasModel = id || query.get("model") || runs.length > 0 || files.length > 0;
    if (!hasModel) {
      return emptyState(
        "No model to chat with yet",
        h("p", "Finish a run, or put a GGUF file in studio's folder."),
        primaryLink("Train a model", "#/train"),
      );
    }
    const transcriptProps = {
      role: "log",
      "aria-label": "Conversation",
      "aria-busy": String(isAnswering()),
      tabindex: 0,
      onscroll,
    };
    return [
      setup.draw(),
      h("div.transcript", transcriptProps, whenLoaded(conversation, transcript)),
      errorBox(send.error ?? command.error),
      composer(),
    ];
  }

  return () => [
    pageHeader("Chat", "", saved.unloadButton(), h("a.button", { href: "#/chat" }, "New chat")),
    h("div.chat", saved.draw(id), h("section.card", whenLoaded(setup.choices, content))),
  ];
}
