// The card that runs `trainready export` on a finished run, and shows its progress and results.

import { download, post } from "../lib/api.js";
import {
  button,
  card,
  errorBox,
  field,
  jobProgress,
  select,
  warningNotes,
} from "../lib/components.js";
import { h } from "../lib/dom.js";
import { baseName, fileSize } from "../lib/format.js";
import { viewUrl } from "../lib/screen.js";

const FORMATS = [
  ["gguf", "GGUF"],
  ["merged", "Merged model"],
  ["adapter", "PEFT adapter"],
  ["gguf-adapter", "GGUF adapter"],
];
const GGUF_TYPES = [
  ["q8_0", "q8_0: nearly exact"],
  ["q5_k_m", "q5_k_m: smaller"],
  ["q4_k_m", "q4_k_m: smallest"],
  ["f16", "f16: not quantised"],
];

const DOWNLOAD_TITLES = {
  model: "Download",
  folder: "Download as ZIP",
  projector: "Download the projector",
  modelfile: "Download the Modelfile",
};
const PROJECTOR_NOTE = "To read images, the model needs its projector in the same folder.";

function exportResult({ result, downloads }, onDownload) {
  const { output, kind, bytes, check, warnings } = result;
  const matching = `${check.same_tokens} of ${check.positions} tokens`;
  const chatLink = h(
    "a.button",
    { href: viewUrl("chat", { model: output }) },
    "Chat with this file",
  );
  const downloadButtons = downloads.map((file) =>
    button(DOWNLOAD_TITLES[file.role], () => onDownload(file.path), {
      title: `${baseName(file.path)}, ${fileSize(file.bytes)}`,
    }),
  );
  const summary = h(
    "div.note.good",
    h("strong", `Exported ${fileSize(bytes)}`),
    h("p", h("code", output)),
    h("p", `${check.loaded_by} loaded it, and ${matching} match the trained model's.`),
    downloads.some(({ role }) => role === "projector") && h("p", PROJECTOR_NOTE),
    h("div.row.export-actions", downloadButtons, kind === "gguf" && chatLink),
  );
  return [summary, warningNotes(warnings)];
}

function exportJob(job, onDownload) {
  const result = job.downloads && exportResult(job, onDownload);
  return h("div.stack", { key: job.id }, jobProgress(job, "Exporting"), result);
}

/** Returns a function that draws the card for the run at `path`. */
export function exportCard(screen, path, refreshRun) {
  const selected = { format: "gguf", type: "q8_0" };
  const setter = (name) => (value) => {
    selected[name] = value;
    screen.drawNow();
  };
  const startOrStop = screen.action(async (runningJob) => {
    if (runningJob) {
      await post("job/stop", { id: runningJob.id });
    } else {
      const { format, type } = selected;
      await post("run/export", { path, format, type: format === "gguf" ? type : "" });
    }
    await refreshRun();
  });
  const save = screen.action((file) =>
    download("run/download", { path, file }).finally(refreshRun),
  );

  function fields(run) {
    const formats = FORMATS.filter(([name]) => run.method !== "full" || !name.includes("adapter"));
    const typeField = field("Quantisation", select(GGUF_TYPES, selected.type, setter("type")));
    return h(
      "div.fields",
      field("Format", select(formats, selected.format, setter("format"))),
      selected.format === "gguf" && typeField,
    );
  }

  return (run) => {
    const runningJob = run.exports.find((job) => job.running);
    const mainButton = runningJob
      ? button("Stop the export", () => startOrStop.run(runningJob), { key: "stop" })
      : button("Export", startOrStop.run, { class: "primary" });
    // A failed export is shown only while it is the newest.
    const shownJobs = run.exports.filter((job, index) => !job.error || index === 0);
    return card(
      "Export",
      fields(run),
      h("div.row", mainButton),
      errorBox(startOrStop.error),
      errorBox(save.error),
      shownJobs.map((job) => exportJob(job, save.run)),
    );
  };
}
