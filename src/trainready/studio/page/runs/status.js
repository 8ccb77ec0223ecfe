// The badge that shows a run's status.

import { badge } from "../lib/components.js";

const LABELS = { running: "training", interrupted: "stopped" };
const TONES = {
  starting: "live",
  running: "live",
  stopping: "warning",
  finished: "good",
  failed: "bad",
  killed: "bad",
  interrupted: "warning",
};

export const isLive = (run) => ["starting", "running", "stopping"].includes(run.status);
export const statusLabel = ({ status }) => LABELS[status] ?? status;
export const statusBadge = (run) => badge(statusLabel(run), TONES[run.status]);
