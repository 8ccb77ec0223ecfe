// The question before a run is deleted. It says what goes, and what stays.

import { get, post } from "../lib/api.js";
import { button, card, checkbox, errorBox, loading } from "../lib/components.js";
import { h } from "../lib/dom.js";
import { fileSize, plural } from "../lib/format.js";

const MAX_NAMES = 6;
const BASE_MODEL_WARNING =
  "An adapter that was trained on this model, and lies outside studio's folders, will no longer load.";

function nameList(names) {
  const items = names.slice(0, MAX_NAMES).map((name) => h("li", h("code", name)));
  const more = names.length > MAX_NAMES && h("li.muted", `and ${names.length - MAX_NAMES} more`);
  return h("ul.names", items, more);
}

const namedGroup = (text, names) => names.length > 0 && h("div", h("p", text), nameList(names));

/** Returns a function that draws the question. `close` is called if the user keeps the run. */
export function deletePanel(screen, run, close) {
  const { path } = run;
  const also = { exports: true, chats: true };
  const preview = screen.poll(() => get("run/deletion", { path }));
  const remove = screen.action(async ({ stamp }) => {
    try {
      await post("run/delete", { path, stamp, ...also });
    } catch (error) {
      await preview.refresh();
      throw error;
    }
    location.replace("#/runs");
  });

  function choice(name, text) {
    const onChange = (checked) => {
      also[name] = checked;
      screen.drawNow();
    };
    return h("label.check", checkbox(also[name], onChange), text);
  }

  function consequences(found) {
    const chats = found.chats + (also.exports ? found.export_chats : 0);
    const exports = `${plural(found.exports.length, "export")} (${fileSize(found.export_bytes)})`;
    const contents = `its weights, checkpoints and logs (${fileSize(found.bytes)})`;
    return [
      h("p", "This deletes ", h("code", run.folder), `, with ${contents}. It cannot be undone.`),
      run.method === "full" && h("p", BASE_MODEL_WARNING),
      found.exports.length > 0 &&
        h("div", choice("exports", `Also delete its ${exports}`), nameList(found.exports)),
      chats > 0 && choice("chats", `Also delete ${plural(chats, "chat")} with it`),
      namedGroup("These files stay, because you added or changed them:", found.kept),
      namedGroup(
        "These exports stay, because you changed them or trained on them:",
        found.kept_exports,
      ),
      namedGroup("These runs went on from it. They have their own weights, and stay:", found.later),
    ];
  }

  return () => {
    const { value, error, refresh } = preview;
    const found = error ? null : value;
    const title = remove.busy ? "Deleting…" : "Delete the run";
    const deleteButton = found && button(title, () => remove.run(found), { class: "danger" });
    return card(
      "Delete",
      errorBox(error, refresh),
      h("div.stack", found ? consequences(found) : !error && loading("Checking its files")),
      !error && errorBox(remove.error),
      h("div.row", button("Cancel", close), deleteButton),
    );
  };
}
