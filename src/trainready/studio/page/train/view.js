// The Train view: a form that builds a `train` command, previews it with a dry run, and starts it.

import { get, post } from "../lib/api.js";
import {
  button,
  card,
  codeBlock,
  errorBox,
  note,
  pageHeader,
  whenLoaded,
} from "../lib/components.js";
import { h } from "../lib/dom.js";
import { viewUrl } from "../lib/screen.js";
import { loadDraft, saveDraft } from "../lib/storage.js";
import { dataPicker } from "./data.js";
import { formError, mentionedOptions, reword } from "./messages.js";
import { modelPicker } from "./models.js";
import { dryRunner, dryRunProgress } from "./preview.js";
import { sampleList } from "./samples.js";
import { fieldShortcuts, settingsForm } from "./settings.js";
import { BLANK_FORM, methodOf, valuesToSend } from "./values.js";

// A dry run is slow, because it imports torch. So it starts only after a pause in the typing.
const DEBOUNCE_MILLISECONDS = 600;
const STAMP_POLL_SECONDS = 2;
const INCOMPLETE_HINT = "Choose a model and data to see whether the run fits, and its command.";
const MEMORY_LIMITS = ["max_memory", "max_host_memory"];

/** Returns the options as text, without the output folder, on which a dry run does not depend. */
const dryRunInputs = (options) => JSON.stringify({ ...options, output: undefined });
const roleInputs = ({ columns, method, shape }) => JSON.stringify([columns, method, shape]);
// Other data gets a new stamp, and is read again anyway.
const changesOnlyRoles = (old, now) => old.data === now.data && roleInputs(old) !== roleInputs(now);
const isAboutInput = (error) => [400, 403].includes(error.status);

/** Returns the draft. Options in the URL's query, as in a link from a run, replace it. */
function initialValues(options, query) {
  const given = [...query].filter(([key]) => options.some(({ name }) => name === key));
  if (given.length > 0) {
    saveDraft("train", JSON.stringify(Object.fromEntries(given)));
    history.replaceState(null, "", "#/train"); // or a reload would undo later edits
  }
  return { ...BLANK_FORM, ...JSON.parse(loadDraft("train")) };
}

/** Has the server check the options. If they are complete and valid, the result has their `command`. */
async function checkOptions(options) {
  const result = await post("form/check", { options });
  result.inputs = dryRunInputs(options);
  if (!options.model || !options.data || Object.keys(result.problems).length > 0) return result;
  try {
    return { ...result, command: await post("command", { options }) };
  } catch (error) {
    if (!isAboutInput(error)) throw error;
    return { ...result, conflict: error };
  }
}

/** Returns a function that draws the form for `train`'s options, and its preview. */
function trainForm(screen, { options, roles, uploads }, query) {
  let typingTimer = null;
  let valuesBeforeTyping = null;

  // What the parts of the form share.
  const form = {
    options,
    roles,
    uploadLimits: uploads,
    values: initialValues(options, query),
    errors: {}, // by field; set before each draw
    isStarting: false,
    setValues,
    setValue: (name, value) => setValues({ ...form.values, [name]: value }),
    toSend: () => valuesToSend(options, form.values),
    maxMemory: () => check.value?.max_memory,
    dryRunResult: () => !dryRun.value?.error && dryRun.value?.result,
  };

  const check = screen.poll(
    (previous) => (typingTimer && previous ? previous : checkOptions(form.toSend())),
    () => STAMP_POLL_SECONDS,
  );

  function dryRunStamp() {
    const isCurrent = !check.error && check.value?.inputs === dryRunInputs(form.toSend());
    // A dry run must not take memory from a run that is starting.
    return (isCurrent && !form.isStarting && check.value.command?.stamp) || null;
  }

  const dryRun = dryRunner(screen, dryRunStamp, form.toSend);
  const data = dataPicker(screen, form, () => check.value?.tables_stamp);
  const drawModels = modelPicker(screen, form);
  const drawSettings = settingsForm(screen, form);

  function setValues(newValues) {
    valuesBeforeTyping ??= form.values;
    form.values = newValues;
    saveDraft("train", JSON.stringify(newValues));
    start.error = null;
    clearTimeout(typingTimer);
    typingTimer = setTimeout(afterTyping, DEBOUNCE_MILLISECONDS);
    screen.drawNow();
  }

  function afterTyping() {
    typingTimer = null;
    check.refresh();
    if (changesOnlyRoles(valuesBeforeTyping, form.values)) data.readRolesAgain();
    valuesBeforeTyping = null;
  }

  const start = screen.action(async () => {
    form.isStarting = true;
    try {
      const { path } = await post("train", { options: form.toSend() });
      saveDraft("train", JSON.stringify({ ...form.values, output: "" })); // the next run needs its own
      location.hash = viewUrl("run", { path });
    } catch (error) {
      form.isStarting = false;
      throw error;
    }
  });

  function reset() {
    if (confirm("Clear the model, the data and all settings?")) setValues(BLANK_FORM);
  }

  /** Returns the errors that keep the run from starting, in the form's words. */
  function blockingErrors() {
    if (check.error) return [formError(check.error, options, form.values, null)];
    const { problems = {}, conflict } = check.value ?? {};
    const errors = Object.entries(problems).map(([name, problem]) =>
      formError(problem, options, form.values, name),
    );
    const other = conflict ?? dryRun.value?.error;
    return other ? [...errors, formError(other, options, form.values)] : errors;
  }

  /** Returns the names of the options that may remedy the errors, or a run that does not fit. */
  function remedies(errors, job) {
    if (errors.length > 0) return errors.flatMap(({ field, remedies }) => [field, ...remedies]);
    if (job?.result?.fits !== false) return [];
    const limits = MEMORY_LIMITS.filter((name) => form.values[name]?.trim());
    const names = [...limits, ...mentionedOptions(job.notices, options)];
    return names.length > 0 ? names : ["method", "max_length"];
  }

  function summary(errors, job) {
    const { model, data: sources } = form.toSend();
    const isComplete = Boolean(model && sources);
    const isValid = isComplete && errors.length === 0;
    const command = !check.error && isComplete && check.value?.command;
    const startError = start.error && formError(start.error, options, form.values);
    const isNew = !errors.some(({ message }) => message === startError?.message);
    return card(
      "Before you start",
      !isComplete && h("p.muted", INCOMPLETE_HINT),
      // An error that has a field is shown in full there.
      errors.map((error) => (error.field ? note(error.message, "bad") : errorBox(error))),
      isValid && !form.isStarting && dryRunProgress(dryRun, (text) => reword(text, options)),
      fieldShortcuts(
        remedies(errors, job),
        form,
        job?.error && button("Try again", dryRun.restart),
      ),
      command && codeBlock("The same in a terminal", command.command),
      isNew && errorBox(startError),
      button(form.isStarting ? "Starting…" : "Start training", start.run, {
        class: "primary large",
        disabled: !isValid || job?.result?.fits === false,
      }),
    );
  }

  return () => {
    const job = dryRun.value;
    const errors = blockingErrors();
    form.errors = Object.fromEntries(errors.filter(({ field }) => field).map((e) => [e.field, e]));
    const { output, inherited } = check.value?.command ?? {};
    const planned = { ...job?.result?.plan, output, inherited };
    const samples = job?.result?.samples;
    return h(
      "div.columns.train",
      h(
        "div.stack",
        card("Model", drawModels()),
        card("Data", data.draw()),
        card(["Settings", button("Reset", reset)], drawSettings(planned)),
      ),
      h(
        "div.stack",
        summary(errors, job),
        samples && card("Examples", sampleList(samples, methodOf(options, form.values))),
      ),
    );
  };
}

export function trainView(screen, query) {
  const form = screen.poll(async () => trainForm(screen, await get("form"), query));
  return () => [
    pageHeader("Train", "Choose a model and your data. The rest has sensible defaults."),
    whenLoaded(form, (drawForm) => drawForm()),
  ];
}
