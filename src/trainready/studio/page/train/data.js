// The data picker: upload a file, choose one from studio's folders, or type a path or Hub name.

import { get, post, StudioError, upload } from "../lib/api.js";
import {
  button,
  errorBox,
  input,
  progressBar,
  removeButton,
  whenLoaded,
} from "../lib/components.js";
import { h } from "../lib/dom.js";
import { memorySize } from "../lib/format.js";
import { icon } from "../lib/icons.js";

const FILE_TYPES = "JSON, JSONL, CSV, TSV, Excel, Parquet or text";

function checkUpload(files, limit) {
  if (files.length > 1) {
    throw new StudioError({
      message: "only one file can be uploaded at a time",
      hint: "drop one file, or type the path of a folder that holds them all",
    });
  }
  if (files[0].size > limit) {
    throw new StudioError({
      message: `${files[0].name} is larger than ${memorySize(limit)}`,
      hint: "copy it into one of studio's folders, and choose it there",
    });
  }
}

/** Returns a function that draws the picker, given the selected path. */
export function dataPicker(screen, onSelect) {
  const about = screen.poll(() => get("about"));
  const listing = screen.poll(() => get("data"));
  let uploadedFraction = 0;
  let isDraggingOver = false;

  const send = screen.action(async (files) => {
    if (files.length === 0) return;
    checkUpload(files, about.value?.upload_limit);
    uploadedFraction = 0;
    const { path } = await upload(files[0], (fraction) => {
      uploadedFraction = fraction;
      screen.redraw();
    });
    onSelect(path);
    await listing.refresh();
  });
  const remove = screen.action(async ({ name, path }, selected) => {
    const question = `Delete the uploaded copy of ${name}? A run that used it could not be resumed.`;
    if (!confirm(question)) return;
    await post("upload/delete", { name });
    if (path === selected) onSelect("");
    await listing.refresh();
  });

  function onDrag(event) {
    isDraggingOver = event.type === "dragover";
    if (event.type === "drop") send.run([...event.dataTransfer.files]);
    screen.redraw();
  }

  function onFileChosen({ target }) {
    send.run([...target.files]);
    target.value = ""; // so that the same file can be chosen again
  }

  function dropZoneStatus() {
    if (send.busy) {
      const percent = Math.round(uploadedFraction * 100);
      return [h("b", `Uploading, ${percent}%`), progressBar("Upload", uploadedFraction)];
    }
    const limit = memorySize(about.value?.upload_limit);
    return [h("b", "Drop a file here, or choose one"), h("small", `${FILE_TYPES}, up to ${limit}`)];
  }

  function dropZone() {
    return h(
      "label.drop",
      { class: isDraggingOver && "over", ondragover: onDrag, ondragleave: onDrag, ondrop: onDrag },
      h("input.visually-hidden", { type: "file", onchange: onFileChosen }),
      icon("upload"),
      dropZoneStatus(),
    );
  }

  function fileEntry(file, selected) {
    const label = h("span", h("b", file.name), h("small", file.uploaded ? "uploaded" : file.path));
    const props = { class: "choice", "aria-pressed": String(file.path === selected) };
    return h(
      "li",
      button(label, () => onSelect(file.path), props),
      file.uploaded && removeButton(`Delete ${file.name}`, () => remove.run(file, selected)),
    );
  }

  function fileList(files, selected) {
    if (files.length === 0) return null;
    const entries = files.map((file) => fileEntry(file, selected));
    return h("ul.choices", { "aria-label": "Data files" }, entries);
  }

  return (selected) => [
    dropZone(),
    errorBox(send.error ?? remove.error),
    input(selected, onSelect, {
      "aria-label": "Data path",
      placeholder: "Or a path, or a Hub dataset",
    }),
    whenLoaded(listing, (files) => fileList(files, selected)),
  ];
}
