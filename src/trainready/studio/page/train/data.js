// Choosing data: a file that is dropped, one in the folders, or a Hub dataset.

import { get, post, Problem, upload } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { memory } from "../lib/format.js";
import { icon } from "../lib/icons.js";
import { button, input, meter, problem, removeButton, shown } from "../lib/parts.js";

export function dataPicker(screen, choose) {
  const about = screen.watch(() => get("about"));
  const files = screen.watch(() => get("data"));
  let sent = 0;
  let isOver = false;

  const send = screen.action(async ([file, ...others]) => {
    const limit = about.value?.upload_limit;
    if (!file) return;
    if (others.length)
      throw new Problem({
        message: "a run takes one file",
        hint: "drop one, or name a folder that holds them all",
      });
    if (file.size > limit) {
      throw new Problem({
        message: `${file.name} is larger than ${memory(limit)}`,
        hint: "copy it into one of studio's folders, and choose it there",
      });
    }
    sent = 0;
    const { path } = await upload(file, (share) => {
      sent = share;
      screen.redraw();
    });
    choose(path);
    await files.again();
  });
  const remove = screen.action(async ({ name, path }, chosen) => {
    if (!confirm(`Delete the uploaded copy of ${name}? A run that used it could not be resumed.`))
      return;
    await post("upload/delete", { name });
    if (path === chosen) choose("");
    await files.again();
  });

  const hover = (over) => (event) => {
    isOver = over;
    if (event.type === "drop") send.run([...event.dataTransfer.files]);
    screen.redraw();
  };
  const onchange = ({ target }) => {
    send.run([...target.files]);
    target.value = ""; // so that the same file can be chosen again
  };
  const choice = (chosen, file) =>
    h(
      "li",
      button(
        h("span", h("b", file.name), h("small", file.uploaded ? "uploaded" : file.path)),
        () => choose(file.path),
        { class: "choice", "aria-pressed": String(file.path === chosen) },
      ),
      file.uploaded && removeButton(`Delete ${file.name}`, () => remove.run(file, chosen)),
    );

  return (chosen) => [
    h(
      "label.drop",
      {
        class: isOver && "over",
        ondragover: hover(true),
        ondragleave: hover(false),
        ondrop: hover(false),
      },
      h("input.unseen", { type: "file", onchange }),
      icon("upload"),
      h(
        "b",
        send.busy ? `Uploading, ${Math.round(sent * 100)}%` : "Drop a file here, or choose one",
      ),
      send.busy
        ? meter("Upload", sent)
        : h(
            "small",
            `JSON, JSONL, CSV, TSV, Excel, Parquet or text, up to ${memory(about.value?.upload_limit)}`,
          ),
    ),
    problem(send.error ?? remove.error),
    input(chosen, choose, {
      "aria-label": "Data path",
      placeholder: "Or a path, or a Hub dataset",
    }),
    shown(
      files,
      (list) =>
        list.length > 0 &&
        h(
          "ul.choices",
          { "aria-label": "Data files" },
          list.map((file) => choice(chosen, file)),
        ),
    ),
  ];
}
