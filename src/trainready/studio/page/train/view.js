// The Train view: a form that builds a `train` command, previews it with a dry run, and starts it.

import { get, post } from "../lib/api.js";
import { button, card, codeBlock, errorBox, pageHeader, whenLoaded } from "../lib/components.js";
import { h } from "../lib/dom.js";
import { viewUrl } from "../lib/screen.js";
import { dataPicker } from "./data.js";
import { modelPicker } from "./models.js";
import { dryRunner, dryRunResult } from "./preview.js";
import { sampleList } from "./samples.js";
import { fieldShortcuts, settingsForm, valuesToSend } from "./settings.js";

const DEBOUNCE_MILLISECONDS = 300;
const INCOMPLETE_HINT = "Choose a model and data to see whether the run fits, and its command.";

// Kept at module level, so that the form survives a visit to another view.
const values = { model: "", data: "" };

const hasModelAndData = () => Boolean(values.model.trim() && values.data.trim());

export function trainView(screen) {
  const form = screen.poll(() => get("form"));
  const currentOptions = () => valuesToSend(form.value ?? [], values);
  const dryRun = dryRunner(screen);
  let timer;

  // The server validates the options, and returns the equivalent command line.
  const command = screen.poll(async () => {
    if (!hasModelAndData()) return null;
    const options = currentOptions();
    const response = await post("command", { options });
    dryRun.schedule(options);
    return response;
  });

  function setValue(name, value) {
    values[name] = value;
    clearTimeout(timer);
    dryRun.cancelScheduled();
    timer = setTimeout(command.refresh, DEBOUNCE_MILLISECONDS);
    screen.drawNow();
  }

  const start = screen.action(async () => {
    clearTimeout(timer);
    dryRun.reset();
    const { path } = await post("train", { options: currentOptions() });
    delete values.output; // the next run needs its own folder
    location.hash = viewUrl("run", { path });
  });
  const drawModels = modelPicker(screen, (name) => setValue("model", name));
  const drawData = dataPicker(screen, (path) => setValue("data", path));

  function formColumn(job) {
    const planned = { ...job?.result?.plan, output: command.value?.output };
    return h(
      "div.stack",
      card("Model", drawModels(values.model)),
      card("Data", drawData(values.data)),
      card("Settings", settingsForm(form.value, values, setValue, planned)),
    );
  }

  function previewColumn(job, isValid) {
    const startButton = button(start.busy ? "Starting…" : "Start training", start.run, {
      class: "primary large",
      disabled: !isValid || Boolean(job?.error),
    });
    const summary = card(
      "Before you start",
      hasModelAndData() ? errorBox(command.error) : h("p.muted", INCOMPLETE_HINT),
      isValid && dryRunResult(dryRun),
      fieldShortcuts(form.value, command.error ?? job?.error),
      isValid && command.value && codeBlock("The same in a terminal", command.value.command),
      errorBox(start.error),
      startButton,
    );
    const samples = job?.result?.samples;
    return h("div.stack", summary, samples && card("Examples", sampleList(samples)));
  }

  return () => {
    const header = pageHeader(
      "Train",
      "Choose a model and your data. The rest has sensible defaults.",
    );
    if (!form.value) return [header, whenLoaded(form)];
    const isValid = hasModelAndData() && !command.error;
    const job = isValid ? dryRun.job() : null;
    return [header, h("div.columns", formColumn(job), previewColumn(job, isValid))];
  };
}
