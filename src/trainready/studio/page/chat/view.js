// The Chat view: the open conversation, next to the list of saved ones.

import {
  button,
  emptyState,
  errorBox,
  loading,
  pageHeader,
  primaryLink,
} from "../lib/components.js";
import { h } from "../lib/dom.js";
import { plural } from "../lib/format.js";
import { icon } from "../lib/icons.js";
import { openConversation } from "./conversation.js";
import { messageControls } from "./messages.js";
import { savedChats } from "./saved.js";
import { transcriptScrolling } from "./scrolling.js";
import { chatSetup } from "./setup.js";
import { drawTurn } from "./transcript.js";

function noModel() {
  return emptyState(
    "No model to chat with yet",
    h("p", "Finish a run, or put a GGUF file in studio's folder."),
    primaryLink("Train a model", "#/train"),
  );
}

function invitation() {
  return emptyState("Ask your model something", h("p", "Conversations are saved on this machine."));
}

export function chatView(screen, query) {
  const foundTurn = /^\d+$/.test(query.get("turn")) ? Number(query.get("turn")) : null;
  let isListing = false; // on a narrow screen, the saved chats take the conversation's place

  const saved = savedChats(screen, () => showList(false));
  const conversation = openConversation(screen, query.get("id"), foundTurn, saved.refresh);
  const setup = chatSetup(screen, conversation, query.get("model"));
  const scrolling = transcriptScrolling(screen, foundTurn);
  const controls = messageControls(screen, conversation, setup, scrolling);

  screen.afterDraw = () => {
    scrolling.afterDraw(conversation.value);
    saved.afterDraw();
  };

  function showList(value) {
    isListing = value;
    screen.redraw();
  }

  function toolbar(hasSetup) {
    const listLabel = [icon("list"), h("span.wide-label", "Chats")];
    const newLabel = [icon("add"), h("span.wide-label", "New chat")];
    return h(
      "div.toolbar",
      button(listLabel, () => showList(true), { class: "narrow-only" }),
      hasSetup && [setup.modelSelect(), setup.optionsButton()],
      h("a.button", { href: "#/chat", onclick: setup.startNew }, newLabel),
    );
  }

  function earlierButton({ first }) {
    const show = () => scrolling.holding(first, conversation.showEarlier);
    return h("div.row.more", button(`Show earlier (${plural(first, "turn")})`, show));
  }

  function laterButtons({ end, count }) {
    if (end === count) return null;
    const showLater = () => scrolling.holding(end - 1, conversation.showLater);
    const showLatest = () => conversation.showLatest().then(scrolling.follow);
    return h(
      "div.row.more",
      button(`Show later (${plural(count - end, "turn")})`, showLater),
      button("Go to the end", showLatest),
    );
  }

  function transcript(value) {
    const { turns, count, stage, first } = value;
    const isAnswering = conversation.isAnswering();
    const drawnTurns = turns.map((turn, position) => {
      const isStreaming = isAnswering && turn.index === count - 1;
      const hasCanvas = setup.settings().builtin_tools.includes("canvas");
      return drawTurn(turn, { isStreaming, hasCanvas, previous: turns[position - 1], controls });
    });
    const props = {
      role: "log",
      "aria-label": "Conversation",
      "aria-busy": String(isAnswering),
      tabindex: 0,
      onscroll: scrolling.onscroll,
    };
    return h(
      "div.transcript",
      props,
      first > 0 && earlierButton(value),
      count > 0 ? drawnTurns : invitation(),
      laterButtons(value),
      isAnswering && stage && loading(stage),
    );
  }

  function card() {
    const failed = [conversation, setup.choices].find((resource) => resource.error);
    const failure = errorBox(failed?.error, failed?.refresh);
    if (!conversation.value || !setup.choices.value) {
      return h("section.card", toolbar(false), failure ?? loading());
    }
    if (!conversation.value.id && !setup.hasModels()) {
      return h("section.card", toolbar(false), failure, noModel());
    }
    return h(
      "section.card",
      controls.dropTarget,
      toolbar(true),
      setup.draw(),
      transcript(conversation.value),
      h("div.stack.status", failure, controls.drawStatus(failed?.error)),
      controls.composer(),
    );
  }

  return () => [
    pageHeader("Chat", ""),
    h(
      "div.chat",
      { class: isListing && "listing" },
      saved.draw(conversation.value?.id ?? query.get("id")),
      card(),
    ),
  ];
}
