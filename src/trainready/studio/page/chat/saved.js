// The saved conversations with their search, and the button that unloads the chat models.

import { get, post } from "../lib/api.js";
import { button, errorBox, input, removeButton, whenLoaded } from "../lib/components.js";
import { h } from "../lib/dom.js";
import { dateTime, integer } from "../lib/format.js";
import { viewUrl } from "../lib/screen.js";
import { chatDraft } from "./drafts.js";

const PAGE_CHATS = 50;
const POLL_SECONDS = 5;
const MAX_SEARCH_LENGTH = 200;

// Opening a conversation draws the view anew, and the list should stay as it was.
const search = chatDraft("search", "");
let limit = PAGE_CHATS;
let scrollTop = 0;

/** `onClose` hides the list on a narrow screen, where it takes the conversation's place. */
export function savedChats(screen, onClose) {
  let isScrollRestored = false;
  const listing = screen.poll(
    () => get("chats", { search: search.value, limit }),
    () => POLL_SECONDS,
  );
  const remove = screen.action(async ({ id, title }, isOpen) => {
    if (!confirm(`Delete the conversation “${title}”?`)) return;
    await post("chat/delete", { id });
    if (isOpen) location.hash = "#/chat";
    else await listing.refresh();
  });
  const unload = screen.action(async () => {
    await post("unload");
    await listing.refresh();
  });

  function onSearch(text) {
    search.set(text);
    limit = PAGE_CHATS;
    screen.drawNow();
    listing.refresh();
  }

  function showMore() {
    limit += PAGE_CHATS;
    listing.refresh();
  }

  function entry(chat, isOpen) {
    const { id, title, updated, turn, excerpt } = chat;
    const [before, match, after] = excerpt ?? [];
    const link = h(
      "a.choice",
      {
        href: viewUrl("chat", excerpt ? { id, turn } : { id }),
        title,
        "aria-current": isOpen && "true",
        onclick: onClose,
      },
      h(
        "span",
        h("b", title),
        excerpt && h("small", before, h("mark", match), after),
        h("small", dateTime(updated)),
      ),
    );
    const deleteButton = removeButton(`Delete “${title}”`, () => remove.run(chat, isOpen));
    return h("li", { key: id }, link, deleteButton);
  }

  function list({ chats, total }, openId) {
    const nothing = search.value.trim() ? "No chat has all these words." : "No saved chats yet.";
    const entries = chats.map((chat) => entry(chat, chat.id === openId));
    function onscroll({ target }) {
      scrollTop = target.scrollTop;
    }
    return h(
      "div.entries",
      { onscroll },
      total === 0 && h("p.muted", nothing),
      h("ul", entries),
      total > chats.length && button(`Show more (${integer(total - chats.length)})`, showMore),
    );
  }

  function unloadButton() {
    const loaded = listing.value?.loaded ?? [];
    if (loaded.length === 0) return null;
    return button("Unload models", unload.run, { title: `Unloads ${loaded.join(" and ")}` });
  }

  function draw(openId) {
    const searchField = input(search.value, onSearch, {
      type: "search",
      "aria-label": "Search chats",
      placeholder: "Search chats",
      maxlength: MAX_SEARCH_LENGTH,
    });
    // A lost connection is reported once, in the conversation.
    const shown = listing.error?.status === 0 ? { ...listing, error: null } : listing;
    return h(
      "aside.saved",
      { "aria-label": "Saved conversations" },
      h("div.search-bar", searchField, button("Close", onClose, { class: "narrow-only" })),
      errorBox(remove.error ?? unload.error),
      whenLoaded(shown, (value) => list(value, openId)),
      unloadButton(),
    );
  }

  function afterDraw() {
    const entries = screen.element.querySelector(".saved .entries");
    if (!entries || isScrollRestored) return;
    entries.scrollTop = scrollTop;
    isScrollRestored = true;
  }

  return { refresh: listing.refresh, draw, afterDraw };
}
