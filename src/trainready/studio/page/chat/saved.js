// The saved conversations, and the models that are loaded for them.

import { get, post } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { moment } from "../lib/format.js";
import { button, problem, removeButton } from "../lib/parts.js";
import { address } from "../lib/screen.js";

export function savedChats(screen) {
  const listing = screen.watch(() => get("chats"));
  const remove = screen.action(async ({ id, title }, isOpen) => {
    if (!confirm(`Delete the conversation “${title}”?`)) return;
    await post("chat/delete", { id });
    if (isOpen) location.hash = "#/chat";
    else await listing.again();
  });
  const unload = screen.action(async () => {
    await post("unload");
    await listing.again();
  });

  const entry = (each, isOpen) =>
    h(
      "li",
      { key: each.id },
      h(
        "a.choice",
        { href: address("chat", { id: each.id }), "aria-current": isOpen && "true" },
        h("span", h("b", each.title), h("small", moment(each.updated))),
      ),
      removeButton(`Delete “${each.title}”`, () => remove.run(each, isOpen)),
    );

  return {
    again: listing.again,
    unloadButton() {
      const loaded = listing.value?.loaded ?? [];
      return (
        loaded.length > 0 &&
        button("Free the memory", unload.run, { title: `Unloads ${loaded.join(" and ")}` })
      );
    },
    draw: (open) =>
      h(
        "aside.saved",
        { "aria-label": "Saved conversations" },
        problem(remove.error ?? unload.error),
        listing.value?.chats.length === 0 && h("p.quiet", "No saved conversations yet."),
        h(
          "ul",
          listing.value?.chats.map((each) => entry(each, each.id === open)),
        ),
      ),
  };
}
