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
import { deletePanel } from "./delete.js";
import { evaluateCard } from "./evaluate.js";
import { exportCard } from "./export.js";
import { nextStageCard } from "./next_stage.js";
import { planSummary } from "./plan.js";
import { renamePanel } from "./rename.js";
import { settingsCard } from "./settings.js";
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
  const isBusy = isLive(run) || [...run.exports, ...run.evaluations].some((job) => job.running);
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
  const rows = [
    ["Step", `${integer(step)} of ${integer(steps)}`],
    "reward" in latest ? ["Reward", decimal(latest.reward)] : ["Loss", decimal(latest.loss)],
    isLive(run) && ["Time left", duration(secondsLeft(run))],
    ["Tokens per second", integer(latest.tokens_per_second)],
    [memoryTitle(run), memorySize(latest.peak_memory_bytes)],
  ];
  const tiles = metricTiles(rows.filter(Boolean));
  const bar = progressBar("Steps done", step / steps);
  return h("section.card", { "aria-label": "Progress" }, tiles, bar);
}

function detailsCard(run) {
  if (run.plan) return card("Details", planSummary(run.plan));
  return run.command && card("Details", codeBlock("The same in a terminal", run.command));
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
  const drawNextStage = nextStageCard(screen);
  let drawEvaluation = null; // made once the run has finished, since it lists files and runs
  let drawPanel = null; // the form that renames or deletes the run, while it is open

  function openPanel(makePanel, run) {
    drawPanel = makePanel(screen, run, closePanel);
    screen.drawNow();
    const control = screen.element.querySelector(".run-panel input, .run-panel .row button");
    control.focus();
    control.select?.();
  }

  function closePanel() {
    drawPanel = null;
    screen.drawNow();
  }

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
    const canManage = !isLive(run) && run.plan;
    // Each button has its own position, so that a focused Stop never turns into Resume.
    return [
      canManage && button("Rename", () => openPanel(renamePanel, run)),
      canManage && button("Delete", () => openPanel(deletePanel, run)),
      isLive(run) && !isStopping && button("Stop", () => command.run("stop")),
      isStopping && run.job?.running && button("Stop at once", () => stopAtOnce(run)),
      canResume && button("Resume", () => command.run("resume"), { class: "primary" }),
      failedToStart && [
        button("Remove from the list", () => command.run("dismiss")),
        primaryLink("Back to the form", "#/train"),
      ],
      isFinished && primaryLink("Chat with it", viewUrl("chat", { model: run.path })),
    ];
  }

  function cards(run) {
    if (!run.plan) return detailsCard(run);
    if (run.status !== "finished") return h("div.columns", settingsCard(run), detailsCard(run));
    drawEvaluation ??= evaluateCard(screen, path, resource.refresh);
    return h(
      "div.columns",
      h("div.stack", drawExport(run), drawEvaluation(run)),
      h("div.stack", drawNextStage(run), settingsCard(run), detailsCard(run)),
    );
  }

  function content(run) {
    const summary = joinPresent([
      run.model,
      [...run.after, run.method].join(" → "),
      dateTime(run.created),
    ]);
    const folder = run.folder !== run.name && h("small", run.folder);
    const onkeydown = (event) => event.key === "Escape" && closePanel();
    return [
      pageHeader(run.name, [statusBadge(run), " ", summary, folder], actions(run)),
      drawPanel && h("div.run-panel", { onkeydown }, drawPanel()),
      errorBox(command.error),
      endingNote(run),
      h("div.stack", warningNotes(run.job?.notices)),
      waitingCard(run),
      run.plan && progressCard(run),
      drawCharts(run),
      cards(run),
    ];
  }

  return () => {
    const isGone = resource.error?.status === 404;
    return [
      h("a.back", { href: "#/runs" }, "← All runs"),
      isGone ? errorBox(resource.error) : whenLoaded(resource, content),
    ];
  };
}
