// Runs `train --dry-run` on the form's settings, and shows whether the run fits in memory.

import { get, post } from "../lib/api.js";
import {
  button,
  errorBox,
  jobProgress,
  loading,
  progressBar,
  warningNotes,
} from "../lib/components.js";
import { h } from "../lib/dom.js";
import { memorySize } from "../lib/format.js";
import { planSummary } from "../runs/plan.js";

const POLL_SECONDS = 0.5;
// The server keeps one dry run, and one reading of tables, for each tab.
export const TAB_ID = crypto.getRandomValues(new Uint32Array(2)).join("-");

/** Returns a resource with the dry run's job. A new stamp starts a new job. */
export function dryRunner(screen, currentStamp, currentOptions) {
  function startOrUpdate(job) {
    if (job) return get("job", { id: job.id });
    return post("preview", { options: currentOptions(), tab: TAB_ID });
  }
  const dryRun = screen.derive(currentStamp, startOrUpdate, (job) =>
    job.running && !dryRun.error ? POLL_SECONDS : null,
  );
  return dryRun;
}

function memoryGauge({ plan, fits }) {
  const neededBytes = Object.values(plan.memory).reduce((sum, bytes) => sum + bytes, 0);
  return h(
    "div.gauge",
    { class: !fits && "over" },
    h("span", `${fits ? "It fits" : "It does not fit"} on ${plan.device_name}`),
    h("b", `needs ${memorySize(neededBytes)}, may use ${memorySize(plan.free_memory_bytes)}`),
    progressBar("Memory", neededBytes / plan.free_memory_bytes),
  );
}

/** Draws a dry run that has not failed. `reword` puts its notices in the form's words. */
export function dryRunProgress(dryRun, reword) {
  const activity = "Reading the data and planning the memory";
  const job = dryRun.value;
  if (dryRun.error) return h("div.stack", errorBox(dryRun.error, dryRun.restart));
  if (!job) return h("div.stack", loading(activity));
  if (job.running)
    return h("div.stack", jobProgress({ ...job, lines: job.lines.map(reword) }, activity));
  return h(
    "div.stack",
    memoryGauge(job.result),
    warningNotes(job.notices.map(reword)),
    !job.result.fits && h("div.row", button("Check again", dryRun.restart)),
    planSummary(job.result.plan),
  );
}
