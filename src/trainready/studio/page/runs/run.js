// The view of one run: its progress, charts and actions.

import { get, post } from "../lib/api.js";
import {
  button,
  card,
  codeBlock,
  errorBox,
  jobProgress,
  metricTiles,
  note,
  pageHeader,
  primaryLink,
  progressBar,
  warningNotes,
  whenLoaded,
} from "../lib/components.js";
import { h } from "../lib/dom.js";
import { dateTime, decimal, duration, integer, joinPresent, memorySize } from "../lib/format.js";
import { viewUrl } from "../lib/screen.js";
import { memoryTitle, runCharts } from "./curves.js";
import { exportCard } from "./export.js";
import { planSummary } from "./plan.js";
import { isLive, statusBadge } from "./status.js";

const EARLY_ENDINGS = {
  interrupted: "The run was stopped.",
  killed: "The run was killed, or the machine went down.",
};

function secondsLeft({ status, step, steps, seconds_a_step: secondsPerStep }) {
  if (status !== "running" || !secondsPerStep) return null;
  return (steps - step) * secondsPerStep;
}

/** Returns the seconds between updates. Long runs get fewer, because drawing slows a CPU run. */
function pollInterval(run) {
  if (secondsLeft(run) > 60) return run.plan.device_name === "CPU" ? 4 : 2;
  const isBusy = isLive(run) || run.exports.some((job) => job.running);
  return isBusy ? 0.7 : 10;
}

function resumeNote({ status, saved_step: savedStep }) {
  const outlook = savedStep
    ? `Resume continues from its checkpoint of step ${integer(savedStep)}.`
    : "It has no checkpoint, so Resume starts again from the first step.";
  return note(`${EARLY_ENDINGS[status]} ${outlook}`);
}

/** Explains why a run ended early, if it did. */
function endingNote(run) {
  if (isLive(run)) return null;
  // A Resume that fails before it trains leaves the run's status as it was.
  const resumeFailed =
    run.job?.result?.error && !run.job.stopping && run.job.result.status !== "interrupted";
  if (run.plan && run.status in EARLY_ENDINGS && !resumeFailed) return resumeNote(run);
  return errorBox(run.error);
}

/** Shows the log while the run is starting or stopping. */
function waitingCard(run) {
  const isTraining = run.status === "running" && run.step > 0;
  if (!isLive(run) || isTraining) return null;
  const activity = run.status === "stopping" ? "Stopping" : "Getting ready";
  return h("section.card", jobProgress({ running: true, lines: run.job?.lines ?? [] }, activity));
}

function progressCard(run) {
  const { step, steps, latest } = run;
  const tiles = metricTiles([
    ["Step", `${integer(step)} of ${integer(steps)}`],
    "reward" in latest ? ["Reward", decimal(latest.reward)] : ["Loss", decimal(latest.loss)],
    ["Time left", duration(secondsLeft(run))],
    ["Tokens per second", integer(latest.tokens_per_second)],
    [memoryTitle(run), memorySize(latest.peak_memory_bytes)],
  ]);
  const bar = progressBar("Steps done", step / steps);
  return h("section.card", { "aria-label": "Progress" }, tiles, bar);
}

function detailsCard(run) {
  const command = codeBlock("The same in a terminal", run.command);
  return card("Details", run.plan && planSummary(run.plan), command);
}

export function runView(screen, query) {
  const path = query.get("path") ?? "";
  const resource = screen.poll(() => get("run", { path }), pollInterval);
  const command = screen.action(async (name, fields) => {
    await post(`run/${name}`, { path, ...fields });
    if (name === "dismiss") location.hash = "#/runs";
    else await resource.refresh();
  });
  const drawCharts = runCharts(screen);
  const drawExport = exportCard(screen, path, resource.refresh);

  function stopAtOnce({ saved_step: savedStep }) {
    const lost = savedStep ? `The steps after step ${integer(savedStep)}` : "All of its steps";
    const question = `Stop without waiting for the checkpoint? ${lost} will be lost.`;
    if (confirm(question)) command.run("stop", { at_once: true });
  }

  function actions(run) {
    const isFinished = run.status === "finished";
    const canResume = !isLive(run) && run.plan && !isFinished;
    const failedToStart = !isLive(run) && !run.plan && run.job;
    const isStopping = run.status === "stopping";
    // Each button has its own position, so that a focused Stop never turns into Resume.
    return [
      isLive(run) && !isStopping && button("Stop", () => command.run("stop")),
      isStopping && button("Stop at once", () => stopAtOnce(run)),
      canResume && button("Resume", () => command.run("resume"), { class: "primary" }),
      failedToStart && [
        button("Remove from the list", () => command.run("dismiss")),
        primaryLink("Back to the form", "#/train"),
      ],
      isFinished && primaryLink("Chat with it", viewUrl("chat", { model: run.path })),
    ];
  }

  function content(run) {
    const summary = joinPresent([
      run.model,
      [...run.after, run.method].join(" → "),
      dateTime(run.created),
    ]);
    const isFinished = run.status === "finished";
    return [
      pageHeader(run.name, [statusBadge(run), " ", summary], actions(run)),
      errorBox(command.error),
      endingNote(run),
      h("div.stack", warningNotes(run.job?.notices)),
      waitingCard(run),
      run.plan && progressCard(run),
      drawCharts(run),
      run.command && h("div.columns", isFinished && drawExport(run), detailsCard(run)),
    ];
  }

  return () => [h("a.back", { href: "#/runs" }, "← All runs"), whenLoaded(resource, content)];
}
