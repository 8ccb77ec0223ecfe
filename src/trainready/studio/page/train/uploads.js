// The drop zone. It uploads data files one by one, and a folder, or files with pictures, as one folder.

import { post, StudioError, upload } from "../lib/api.js";
import { errorBox, note, progressBar } from "../lib/components.js";
import { h } from "../lib/dom.js";
import { integer, memorySize, plural } from "../lib/format.js";
import { icon } from "../lib/icons.js";

const FILE_TYPES = "JSON, JSONL, CSV, TSV, Excel, Parquet or text, or pictures with their table";
const COPY_HINT = "copy it into one of studio's folders, and choose it there";
const AT_A_TIME = 4;

// An item is `{file, path}`, where the path starts with the name of the folder that was chosen, if any.
const asItem = (file) => ({ file, path: file.webkitRelativePath || file.name });
const isHidden = ({ path }) => /(^|\/)(\.|~\$|__MACOSX\/)/.test(path);

async function itemsUnder(entry) {
  if (entry.isFile) {
    const file = await new Promise((resolve, reject) => entry.file(resolve, reject));
    return [{ file, path: entry.fullPath.slice(1) }];
  }
  const reader = entry.createReader();
  const readMore = () => new Promise((resolve, reject) => reader.readEntries(resolve, reject));
  const children = [];
  for (let some = await readMore(); some.length > 0; some = await readMore()) {
    children.push(...some.filter(({ name }) => !name.startsWith(".")));
  }
  return (await Promise.all(children.map(itemsUnder))).flat();
}

/** Lists what was dropped. The browser allows the first step only while the event is handled. */
async function droppedItems({ items, files }) {
  const entries = [...items].map((item) => item.webkitGetAsEntry()).filter(Boolean);
  if (!entries.some((entry) => entry.isDirectory)) return [...files].map(asItem);
  return (await Promise.all(entries.map(itemsUnder))).flat();
}

function checkSize(items, limits) {
  const subject = items.length > 1 ? "the upload" : items[0].file.name;
  if (totalBytes(items) > limits.max_bytes) {
    const message = `${subject} is larger than ${memorySize(limits.max_bytes)}`;
    throw new StudioError({ message, hint: COPY_HINT });
  }
  if (items.length > limits.max_files) {
    const message = `${subject} has more than ${integer(limits.max_files)} files`;
    throw new StudioError({ message, hint: COPY_HINT });
  }
}

const totalBytes = (items) => items.reduce((sum, { file }) => sum + file.size, 0);

/** Uploads the items, a few at a time, and returns their paths. The first failure ends it. */
async function uploadAll(items, queryOf, onProgress) {
  const total = totalBytes(items) || 1;
  const pending = [...items.entries()];
  const paths = [];
  let sentBytes = 0;
  async function work() {
    while (pending.length > 0) {
      const [index, item] = pending.shift();
      let own = 0;
      const count = (fraction) => {
        sentBytes += (fraction - own) * item.file.size;
        own = fraction;
        onProgress(sentBytes / total);
      };
      paths[index] = (await upload(item.file, count, queryOf(item))).path;
    }
  }
  const workers = Array.from({ length: AT_A_TIME }, work);
  try {
    await Promise.all(workers);
  } finally {
    pending.length = 0;
    await Promise.allSettled(workers);
  }
  return paths;
}

async function uploadFolder(items, onProgress) {
  const top = items[0].path.split("/")[0];
  const isOneFolder = items.every(({ path }) => path.startsWith(`${top}/`));
  const { batch } = await post("upload/begin");
  const queryOf = ({ path }) => ({ batch, name: isOneFolder ? path.slice(top.length + 1) : path });
  try {
    await uploadAll(items, queryOf, onProgress);
    return (await post("upload/finish", { batch, name: isOneFolder ? top : "pictures" })).path;
  } catch (error) {
    // If this fails too, the server removes the batch later.
    await post("upload/delete", { name: batch }).catch(() => {});
    throw error;
  }
}

/** Returns a function that draws the drop zone. `onUploaded` gets the paths of the new sources. */
export function dropZone(screen, limits, onUploaded) {
  const isData = ({ path }) => new RegExp(limits.data, "i").test(path);
  const isPicture = ({ path }) => new RegExp(limits.pictures, "i").test(path);
  let uploadedFraction = 0;
  let isDraggingOver = false;
  let skipped = [];

  function onProgress(fraction) {
    uploadedFraction = fraction;
    screen.redraw();
  }

  const send = screen.action(async (chosen) => {
    uploadedFraction = 0;
    skipped = [];
    const visible = (await chosen).filter((item) => !isHidden(item));
    const items = visible.filter((item) => isData(item) || isPicture(item));
    if (items.length === 0) {
      const found = visible.length === 1 ? `\`${visible[0].path}\` is not` : "none of that is";
      const message = `${found} a kind of file that can be trained on`;
      throw new StudioError({ message, hint: `give ${FILE_TYPES}` });
    }
    checkSize(items, limits);
    const isFolder = items.some((item) => isPicture(item) || item.path.includes("/"));
    const paths = isFolder
      ? [await uploadFolder(items, onProgress)]
      : await uploadAll(items, () => ({}), onProgress);
    skipped = visible.filter((item) => !isData(item) && !isPicture(item));
    await onUploaded(paths);
  });

  function onDrag(event) {
    isDraggingOver = event.type === "dragover";
    if (event.type === "drop") send.run(droppedItems(event.dataTransfer));
    screen.redraw();
  }

  function onchange({ target }) {
    if (target.files.length > 0) send.run([...target.files].map(asItem));
    target.value = ""; // so that the same file can be chosen again
  }

  function status() {
    if (send.busy) {
      const percent = Math.round(uploadedFraction * 100);
      return [h("b", `Uploading, ${percent}%`), progressBar("Upload", uploadedFraction)];
    }
    const limit = memorySize(limits.max_bytes);
    return [h("b", "Drop a file or a folder here"), h("small", `${FILE_TYPES}. Up to ${limit}.`)];
  }

  function chooser(text, props) {
    const all = { type: "file", onchange, disabled: send.busy, ...props };
    return h("label.button", h("input.visually-hidden", all), text);
  }

  function skippedNote() {
    if (skipped.length === 0) return null;
    const count = plural(skipped.length, "file");
    return note(`left out as neither data nor pictures: ${count}, such as \`${skipped[0].path}\``);
  }

  return () => [
    h(
      "div.drop",
      { class: isDraggingOver && "over", ondragover: onDrag, ondragleave: onDrag, ondrop: onDrag },
      icon("upload"),
      status(),
      h(
        "div.row",
        chooser("Choose files", { multiple: true }),
        chooser("Choose a folder", { webkitdirectory: true }),
      ),
    ),
    errorBox(send.error),
    skippedNote(),
  ];
}
