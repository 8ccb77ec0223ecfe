// The Train view: a form that builds a `train` command, previews it with a dry run, and starts it.

import { get, post } from "../lib/api.js";
import { button, card, codeBlock, errorBox, pageHeader, whenLoaded } from "../lib/components.js";
import { h } from "../lib/dom.js";
import { viewUrl } from "../lib/screen.js";
import { loadDraft, saveDraft } from "../lib/storage.js";
import { dataPicker } from "./data.js";
import { modelPicker } from "./models.js";
import { dryRunner, dryRunResult } from "./preview.js";
import { sampleList } from "./samples.js";
import { fieldShortcuts, mentionedOptions, settingsForm, valuesToSend } from "./settings.js";

// A dry run is slow, because it imports torch. So it starts only after a pause in the typing.
const DEBOUNCE_MILLISECONDS = 600;
const STAMP_POLL_SECONDS = 2;
const INCOMPLETE_HINT = "Choose a model and data to see whether the run fits, and its command.";
const MEMORY_LIMITS = ["max_memory", "max_host_memory"];
const BLANK_FORM = { model: "", data: "" };

/** Returns the options as text, without the output folder, on which a dry run does not depend. */
const dryRunInputs = (options) => JSON.stringify({ ...options, output: undefined });

/** Returns a function that draws the form for `train`'s `options`, and its preview. */
function trainForm(screen, options) {
  let values = { ...BLANK_FORM, ...JSON.parse(loadDraft("train")) };
  let typingTimer = null;
  let isStarting = false;
  const currentOptions = () => valuesToSend(options, values);
  const hasModelAndData = () => Boolean(values.model.trim() && values.data.trim());

  // The server validates the options, and returns the command line and a stamp of its inputs.
  async function loadCommand(previous) {
    if (!hasModelAndData()) return null;
    if (typingTimer && !command.error) return previous ?? null;
    const sent = currentOptions();
    return { ...(await post("command", { options: sent })), inputs: dryRunInputs(sent) };
  }

  function currentStamp() {
    const isCurrent = !command.error && command.value?.inputs === dryRunInputs(currentOptions());
    // A dry run must not take memory from a run that is starting.
    return isCurrent && !isStarting ? command.value.stamp : null;
  }

  const command = screen.poll(loadCommand, () => STAMP_POLL_SECONDS);
  const dryRun = dryRunner(screen, currentStamp, currentOptions);

  function setValues(newValues) {
    values = newValues;
    saveDraft("train", JSON.stringify(values));
    start.error = null;
    clearTimeout(typingTimer);
    typingTimer = setTimeout(() => {
      typingTimer = null;
      command.refresh();
    }, DEBOUNCE_MILLISECONDS);
    screen.drawNow();
  }

  const setValue = (name, value) => setValues({ ...values, [name]: value });

  const start = screen.action(async () => {
    isStarting = true;
    try {
      const { path } = await post("train", { options: currentOptions() });
      saveDraft("train", JSON.stringify({ ...values, output: "" })); // the next run needs its own
      location.hash = viewUrl("run", { path });
    } catch (error) {
      isStarting = false;
      throw error;
    }
  });
  const drawModels = modelPicker(screen, (name) => setValue("model", name));
  const drawData = dataPicker(screen, (path) => setValue("data", path));

  function reset() {
    if (confirm("Clear the model, the data and all settings?")) setValues(BLANK_FORM);
  }

  function formColumn(job) {
    const { output, inherited } = command.value ?? {};
    const planned = { ...job?.result?.plan, output, inherited };
    return h(
      "div.stack",
      card("Model", drawModels(values.model)),
      card("Data", drawData(values.data)),
      card(["Settings", button("Reset", reset)], settingsForm(options, values, setValue, planned)),
    );
  }

  /** Returns the names of the options that may remedy an error, or a run that does not fit. */
  function remedies(job) {
    const error = command.error ?? job?.error;
    if (error) return mentionedOptions(options, [error.message, error.details, error.hint]);
    if (job?.result?.fits !== false) return [];
    const limits = MEMORY_LIMITS.filter((name) => values[name]?.trim());
    const names = [...limits, ...mentionedOptions(options, job.notices)];
    return names.length > 0 ? names : ["method", "max_length"];
  }

  function previewColumn(job) {
    const isValid = hasModelAndData() && !command.error;
    const startButton = button(isStarting ? "Starting…" : "Start training", start.run, {
      class: "primary large",
      disabled: !isValid || Boolean(job?.error) || job?.result?.fits === false,
    });
    const summary = card(
      "Before you start",
      hasModelAndData() ? errorBox(command.error) : h("p.muted", INCOMPLETE_HINT),
      isValid && !isStarting && dryRunResult(dryRun),
      fieldShortcuts(remedies(job)),
      isValid && command.value && codeBlock("The same in a terminal", command.value.command),
      start.error?.message !== command.error?.message && errorBox(start.error),
      startButton,
    );
    const samples = job?.result?.samples;
    return h("div.stack", summary, samples && card("Examples", sampleList(samples, values.method)));
  }

  return () => h("div.columns", formColumn(dryRun.value), previewColumn(dryRun.value));
}

export function trainView(screen) {
  const form = screen.poll(async () => trainForm(screen, await get("form")));
  return () => [
    pageHeader("Train", "Choose a model and your data. The rest has sensible defaults."),
    whenLoaded(form, (drawForm) => drawForm()),
  ];
}
