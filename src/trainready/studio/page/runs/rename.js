// The form that renames a run.

import { post } from "../lib/api.js";
import { button, card, errorBox, field, input } from "../lib/components.js";
import { h } from "../lib/dom.js";
import { viewUrl } from "../lib/screen.js";
import { followRename } from "./selection.js";

const HELP = "This renames its folder. Its exports, its chats and its later stages follow.";

/** Returns a function that draws the form. `close` is called when the user is done with it. */
export function renamePanel(screen, run, close) {
  let name = run.name;
  const rename = screen.action(async () => {
    const { path } = await post("run/rename", { path: run.path, name });
    followRename(run.path, path);
    // The old address names no run any more, so Back must not lead there.
    if (path !== run.path) location.replace(viewUrl("run", { path }));
    else close();
  });

  function setName(text) {
    name = text;
    rename.error = null;
    screen.drawNow();
  }

  function onsubmit(event) {
    event.preventDefault();
    rename.run();
  }

  return () => {
    const submitButton = h("button.primary", rename.busy ? "Renaming…" : "Rename the run");
    const form = h(
      "form.stack",
      { onsubmit },
      field("New name", input(name, setName), HELP),
      errorBox(rename.error),
      h("div.row", submitButton, button("Cancel", close)),
    );
    return card("Rename", form);
  };
}
