// Runs `train --dry-run` on the form's settings, and shows whether the run fits in memory.

import { get, post } from "../lib/api.js";
import { errorBox, jobProgress, loading, progressBar, warningNotes } from "../lib/components.js";
import { h } from "../lib/dom.js";
import { memorySize } from "../lib/format.js";
import { planSummary } from "../runs/plan.js";

// A dry run is slow, because it imports torch. So it starts only after a pause in the typing, and
// its result survives a visit to another view.
const DEBOUNCE_MILLISECONDS = 700;
const POLL_SECONDS = 0.5;
let lastRun = null; // `{key, job}`

export function dryRunner(screen) {
  let requested = null; // `{key, options}`
  let timer;

  async function startOrUpdateJob() {
    if (!requested) return null;
    if (lastRun?.key !== requested.key) {
      const { key, options } = requested;
      lastRun = { key, job: await post("preview", { options }) };
    } else if (lastRun.job.running) {
      const polled = lastRun; // `lastRun` may be replaced during the request
      polled.job = await get("job", { id: polled.job.id });
    }
    return lastRun?.job ?? null;
  }

  const resource = screen.poll(startOrUpdateJob, (job) =>
    job?.running && !resource.error ? POLL_SECONDS : null,
  );

  return {
    /** Schedules a dry run. A change of the output folder alone does not need a new one. */
    schedule(options) {
      requested = { options, key: JSON.stringify({ ...options, output: undefined }) };
      clearTimeout(timer);
      timer = setTimeout(resource.refresh, DEBOUNCE_MILLISECONDS);
    },
    cancelScheduled() {
      clearTimeout(timer);
    },
    reset() {
      clearTimeout(timer);
      requested = null;
      lastRun = null;
    },
    retry() {
      lastRun = null;
      resource.refresh();
    },
    /** Returns the job for the current settings, or null if it has not started. */
    job: () => (lastRun && lastRun.key === requested?.key ? lastRun.job : null),
    error: () => resource.error,
  };
}

export function dryRunResult(dryRun) {
  const activity = "Reading the data and planning the memory";
  const job = dryRun.job();
  const error = dryRun.error() ?? job?.error;
  if (error) return h("div.stack", errorBox(error, dryRun.retry));
  if (!job) return h("div.stack", loading(activity));
  if (job.running) return h("div.stack", jobProgress(job, activity));

  const { plan, fits } = job.result;
  const neededBytes = Object.values(plan.memory).reduce((sum, bytes) => sum + bytes, 0);
  const gauge = h(
    "div.gauge",
    h("span", `${fits ? "It fits" : "It does not fit"} on ${plan.device_name}`),
    h("b", `${memorySize(neededBytes)} of ${memorySize(plan.free_memory_bytes)} free`),
    progressBar("Memory", neededBytes / plan.free_memory_bytes),
  );
  return h("div.stack", gauge, warningNotes(job.notices), planSummary(plan));
}
