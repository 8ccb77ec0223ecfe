// The list of saved conversations, and the button that unloads the chat models.

import { get, post } from "../lib/api.js";
import { button, errorBox, removeButton } from "../lib/components.js";
import { h } from "../lib/dom.js";
import { dateTime } from "../lib/format.js";
import { viewUrl } from "../lib/screen.js";

export function savedChats(screen) {
  const listing = screen.poll(() => get("chats"));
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

  function entry(chat, isOpen) {
    const link = h(
      "a.choice",
      { href: viewUrl("chat", { id: chat.id }), "aria-current": isOpen && "true" },
      h("span", h("b", chat.title), h("small", dateTime(chat.updated))),
    );
    const deleteButton = removeButton(`Delete “${chat.title}”`, () => remove.run(chat, isOpen));
    return h("li", { key: chat.id }, link, deleteButton);
  }

  function unloadButton() {
    const loaded = listing.value?.loaded ?? [];
    if (loaded.length === 0) return null;
    return button("Unload models", unload.run, { title: `Unloads ${loaded.join(" and ")}` });
  }

  function draw(openId) {
    const chats = listing.value?.chats;
    const entries = chats?.map((chat) => entry(chat, chat.id === openId));
    return h(
      "aside.saved",
      { "aria-label": "Saved conversations" },
      errorBox(remove.error ?? unload.error),
      chats?.length === 0 && h("p.muted", "No saved conversations yet."),
      h("ul", entries),
    );
  }

  return { refresh: listing.refresh, unloadButton, draw };
}
