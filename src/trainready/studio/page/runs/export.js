// `trainready export` for a finished run, with its progress and its results.

import { post } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { fileSize } from "../lib/format.js";
import { button, card, field, note, problem, progress, select } from "../lib/parts.js";
import { address } from "../lib/screen.js";

const FORMATS = [
  ["gguf", "GGUF"],
  ["merged", "Merged model"],
  ["adapter", "PEFT adapter"],
  ["gguf-adapter", "GGUF adapter"],
];
const TYPES = [
  ["q8_0", "q8_0: nearly exact"],
  ["q5_k_m", "q5_k_m: smaller"],
  ["q4_k_m", "q4_k_m: smallest"],
  ["f16", "f16: not quantised"],
];

function result({ output, kind, bytes, check, warnings }) {
  return [
    h(
      "div.note.good",
      h("strong", `Exported ${fileSize(bytes)}`),
      h("p", h("code", output)),
      h(
        "p",
        `${check.loaded_by} loaded it, and ${check.same_tokens} of ${check.positions} tokens are the trained model's.`,
      ),
      kind === "gguf" &&
        h("a.button", { href: address("chat", { model: output }) }, "Chat with this file"),
    ),
    warnings.map((text) => note(text)),
  ];
}

export function exporter(screen, path, changed) {
  const wanted = { format: "gguf", type: "q8_0" };
  const choose = (name) => (value) => {
    wanted[name] = value;
    screen.drawNow();
  };
  const act = screen.action(async (job) => {
    if (job) await post("job/stop", { id: job.id });
    else
      await post("run/export", {
        path,
        format: wanted.format,
        type: wanted.format === "gguf" ? wanted.type : "",
      });
    await changed();
  });

  return (run) => {
    const running = run.exports.find((job) => job.running);
    const formats = FORMATS.filter(([name]) => run.method !== "full" || !name.includes("adapter"));
    const worthShowing = run.exports.filter((job, place) => !job.error || place === 0);
    return card(
      "Export",
      h(
        "div.fields",
        field("Format", select(formats, wanted.format, choose("format"))),
        wanted.format === "gguf" && field("Weights", select(TYPES, wanted.type, choose("type"))),
      ),
      h(
        "div.row",
        button(running ? "Stop the export" : "Export", () => act.run(running), {
          class: !running && "primary",
        }),
      ),
      problem(act.error),
      worthShowing.map((job) =>
        h(
          "div.stack",
          { key: job.id },
          progress(job, "Exporting"),
          job.result?.output && result(job.result),
        ),
      ),
    );
  };
}
