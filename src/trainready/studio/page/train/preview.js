// `train --dry-run` for what is in the form: whether it fits, and what it would do.

import { get, post } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { memory } from "../lib/format.js";
import { loading, meter, note, problem, progress } from "../lib/parts.js";
import { planFacts } from "../runs/plan.js";

// A dry run imports torch, so it waits for the typing to end, and its result stays while other views are open.
const PAUSE_MILLISECONDS = 700;
let last = null;

export function dryRun(screen) {
  let wanted = null;
  let timer;
  const watched = screen.watch(
    async () => {
      if (!wanted) return null;
      if (last?.key !== wanted.key) {
        const { key, options } = wanted;
        last = { key, job: await post("preview", { options }) };
      } else if (last.job.running) {
        const asked = last;
        asked.job = await get("job", { id: asked.job.id });
      }
      return last?.job ?? null;
    },
    (job) => (job?.running && !watched.error ? 0.5 : null),
  );
  const wait = () => clearTimeout(timer);
  return {
    wait,
    follow(options) {
      wanted = { options, key: JSON.stringify({ ...options, output: undefined }) };
      wait();
      timer = setTimeout(watched.again, PAUSE_MILLISECONDS);
    },
    forget() {
      wait();
      wanted = last = null;
    },
    retry() {
      last = null;
      watched.again();
    },
    job: () => (last && last.key === wanted?.key ? last.job : null),
    error: () => watched.error,
  };
}

export function verdict(job, preview) {
  const doing = "Reading the data and planning the memory";
  const failure = preview.error() ?? job?.error;
  if (failure) return h("div.stack", problem(failure, preview.retry));
  if (!job || job.running) return h("div.stack", job ? progress(job, doing) : loading(doing));
  const { plan } = job.result;
  const needed = Object.values(plan.memory).reduce((sum, bytes) => sum + bytes, 0);
  return h(
    "div.stack",
    h(
      "div.gauge",
      h("span", `It fits on ${plan.device_name}`),
      h("b", `${memory(needed)} of ${memory(plan.free_memory_bytes)} free`),
      meter("Memory", needed / plan.free_memory_bytes),
    ),
    job.notices.map((text) => note(text)),
    planFacts(plan),
  );
}
