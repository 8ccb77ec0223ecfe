// Chat: one conversation as it streams, beside the saved ones.

import { get, post } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { button, empty, heading, loading, problem, shown } from "../lib/parts.js";
import { address } from "../lib/screen.js";
import { savedChats } from "./saved.js";
import { chatSetup } from "./setup.js";
import { turn } from "./transcript.js";

const STREAM_PAUSE_SECONDS = 0.08;
const NEAR_THE_END_PIXELS = 60;

export function chat(screen, query) {
  let id = query.get("id");
  let draft = "";
  let follows = true;
  const setup = chatSetup(screen, query.get("model"));
  const saved = savedChats(screen);

  // The server answers when there is news, with only the last turn; version 0 means that the answer is complete.
  const talk = screen.watch(
    async (before) => {
      if (!id) return { turns: [], version: 0 };
      const first = Math.max((before?.turns.length ?? 0) - 1, 0);
      const now = await get("chat", { id, seen: before?.version ?? 0, first }, screen.signal);
      if (!before) setup.take(now.setup);
      if (!now.version) saved.again();
      return { ...now, turns: [...(before?.turns.slice(0, first) ?? []), ...now.turns] };
    },
    (now) => (now.version ? (talk.error ? 3 : STREAM_PAUSE_SECONDS) : null),
  );
  const isAnswering = () => Boolean(talk.value?.version);

  const send = screen.action(async () => {
    if (!draft.trim() || isAnswering()) return;
    const question = draft;
    ({ id } = await post("chat", { id, question, setup: setup.value() }));
    if (draft === question) draft = "";
    follows = true;
    if (!screen.signal.aborted) history.replaceState(null, "", address("chat", { id }));
    saved.again();
    await talk.again();
  });
  const act = screen.action((verb, more) => post(`chat/${verb}`, { id, ...more }));
  const decide = (call, allow) => {
    screen.element.querySelector(".transcript").focus({ preventScroll: true }); // the button is about to go
    act.run("consent", { call, allow });
  };

  const onscroll = ({ target }) =>
    (follows = target.scrollHeight - target.scrollTop - target.clientHeight < NEAR_THE_END_PIXELS);
  screen.afterDraw = () => follows && screen.element.querySelector(".transcript")?.scrollTo(0, 1e9);

  function composer() {
    const onsubmit = (event) => {
      event.preventDefault();
      send.run();
    };
    const onkeydown = (event) =>
      event.key === "Enter" && !event.shiftKey && !event.isComposing && onsubmit(event);
    const oninput = ({ target }) => {
      draft = target.value;
      screen.drawNow();
    };
    return h(
      "form.composer",
      { onsubmit },
      h("textarea", {
        "aria-label": "Message",
        placeholder: "Write a message",
        title: "Enter sends; Shift+Enter starts a new line",
        rows: 1,
        value: draft,
        oninput,
        onkeydown,
      }),
      isAnswering()
        ? button("Stop", () => act.run("stop"), { key: "stop" })
        : h("button.primary", { disabled: !draft.trim() }, "Send"),
    );
  }

  const transcript = ({ turns, stage, version }) => [
    turns.length
      ? turns.map((each, place) =>
          turn(each, { isOpen: version > 0 && place === turns.length - 1, decide }),
        )
      : empty("Ask your model something", h("p", "Conversations are saved on this machine.")),
    version > 0 && stage && loading(stage),
  ];

  function conversation({ runs, files }) {
    if (!id && !runs.length && !files.length && !query.get("model")) {
      return empty(
        "No model to chat with yet",
        h("p", "Finish a run, or put a GGUF file in studio's folder."),
        h("a.button.primary", { href: "#/train" }, "Train a model"),
      );
    }
    return [
      setup.draw(),
      h(
        "div.transcript",
        {
          role: "log",
          "aria-label": "Conversation",
          "aria-busy": String(isAnswering()),
          tabindex: 0,
          onscroll,
        },
        shown(talk, transcript),
      ),
      problem(send.error ?? act.error),
      composer(),
    ];
  }

  return () => [
    heading("Chat", "", saved.unloadButton(), h("a.button", { href: "#/chat" }, "New chat")),
    h("div.chat", saved.draw(id), h("section.card.talk", shown(setup.choices, conversation))),
  ];
}
