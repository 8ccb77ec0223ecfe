// The card that runs `trainready eval` on a finished run, and shows its reports.

import { get, post, upload } from "../lib/api.js";
import {
  button,
  card,
  codeBlock,
  collapsible,
  errorBox,
  field,
  input,
  jobProgress,
  note,
  select,
} from "../lib/components.js";
import { h } from "../lib/dom.js";
import { baseName } from "../lib/format.js";
import { evalReport } from "./report.js";

const MORE_FIELDS = [
  ["reward", "Reward", "Scores generated answers: a built-in one such as exact, or FILE.py."],
  ["split", "Split", "A dataset's split, or a slice such as train[:200]."],
  ["columns", "Columns", "Such as prompt=question. Default: the run's."],
  ["max_new_tokens", "Max new tokens", "The longest generated answer. Default: the run's."],
];
const SAMPLE_COUNTS = ["0", "3", "10", "30"].map((count) => [count, count]);
const SAMPLES_HELP = "Answers to show side by side. Generating needs all weights in VRAM.";

function evaluation(job, index) {
  if (job.outdated) {
    const name = baseName(job.data);
    const text = `The evaluation on \`${name}\` is out of date: a model or a file has changed since.`;
    return index === 0 && note(text);
  }
  const hasReport = Boolean(job.result?.difference);
  return h(
    "div.stack.evaluation",
    { key: job.id },
    jobProgress(job, "Evaluating"),
    hasReport && evalReport(job),
    hasReport && collapsible("The command", codeBlock("The same in a terminal", job.command)),
  );
}

/** Returns the other finished runs as choices, with the run's own earlier stages first. */
function baselines(run, allRuns) {
  const stages = (run.plan.stages ?? []).map(({ folder }) => folder);
  const others = allRuns.filter(({ path, status }) => status === "finished" && path !== run.path);
  const earlier = others.filter(({ path }) => stages.includes(path));
  const unrelated = others.filter(({ path }) => !stages.includes(path));
  return [
    ["", "Its base model"],
    ...earlier.map(({ path, label }) => [path, `${label} (an earlier stage)`]),
    ...unrelated.map(({ path, label }) => [path, label]),
  ];
}

/** Returns a function that draws the card for the run at `path`. */
export function evaluateCard(screen, path, refreshRun) {
  const values = { data: "", against: "", samples: "3" };
  const choices = screen.poll(async () => {
    const [files, { runs }] = await Promise.all([get("data"), get("runs")]);
    return { files, runs };
  });
  const setter = (name) => (value) => {
    values[name] = value;
    startOrStop.error = null;
    screen.drawNow();
  };
  const startOrStop = screen.action(async (runningJob) => {
    const { against, samples, ...options } = values;
    if (runningJob) await post("job/stop", { id: runningJob.id });
    else await post("run/eval", { path, options, against, samples: Number(samples) });
    await refreshRun();
  });
  const uploading = screen.action(async (file) => {
    values.data = (await upload(file, () => {})).path;
  });

  function uploadButton() {
    const onchange = ({ target }) => {
      if (target.files.length > 0) uploading.run(target.files[0]);
      target.value = ""; // so that choosing the same file again is a change too
    };
    const picker = h("input.visually-hidden", { type: "file", onchange });
    return h("label.button", picker, uploading.busy ? "Uploading…" : "Upload a file");
  }

  function fields(run) {
    const { files = [], runs = [] } = choices.value ?? {};
    const suggestions = files.map((file) => h("option", { value: file.path }));
    const dataInput = input(values.data, setter("data"), { list: "data-files" });
    const samples = select(SAMPLE_COUNTS, values.samples, setter("samples"));
    const more = MORE_FIELDS.map(([name, label, help]) =>
      field(label, input(values[name] ?? "", setter(name)), help),
    );
    return [
      h(
        "div.wide-fields",
        field("Held-out data", dataInput, "Rows that the run was not trained on."),
        field("Compare with", select(baselines(run, runs), values.against, setter("against"))),
      ),
      h("datalist", { id: "data-files" }, suggestions),
      collapsible(
        "More options",
        h("div.wide-fields", more, field("Samples", samples, SAMPLES_HELP)),
      ),
    ];
  }

  return (run) => {
    const runningJob = run.evaluations.find((job) => job.running);
    const mainButton = runningJob
      ? button("Stop the evaluation", () => startOrStop.run(runningJob), { key: "stop" })
      : button("Evaluate", startOrStop.run, { class: "primary", disabled: uploading.busy });
    return card(
      "Evaluate",
      fields(run),
      h("div.row", mainButton, uploadButton()),
      errorBox(startOrStop.error ?? uploading.error),
      errorBox(choices.error, choices.refresh),
      run.evaluations.map(evaluation),
    );
  };
}
