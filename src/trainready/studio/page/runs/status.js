// How a run stands, in the page's words.

import { badge } from "../lib/parts.js";

const WORDS = { running: "training", interrupted: "stopped" };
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
export const statusBadge = ({ status }) => badge(WORDS[status] ?? status, TONES[status]);
