// One run: how far it is, its curves, and what can be done with it.

import { get, post } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { duration, figure, memory, moment, whole } from "../lib/format.js";
import {
  button,
  card,
  codeBlock,
  figures,
  heading,
  meter,
  note,
  problem,
  progress,
  shown,
} from "../lib/parts.js";
import { address } from "../lib/screen.js";
import { curves, memoryTitle } from "./curves.js";
import { exporter } from "./export.js";
import { planFacts } from "./plan.js";
import { isLive, statusBadge } from "./status.js";

const ENDINGS = {
  interrupted: "It was stopped. Resume goes on from its last checkpoint.",
  killed: "It was killed, or the machine went down. Resume goes on from its last checkpoint.",
};

const secondsLeft = ({ status, step, steps, seconds_a_step: pace }) =>
  status === "running" && pace ? (steps - step) * pace : null;

/** A long run is drawn less often, since on a CPU the drawing takes from the same cores. */
function pause(now) {
  if (secondsLeft(now) > 60) return now.plan.device_name === "CPU" ? 4 : 2;
  return isLive(now) || now.exports.some((job) => job.running) ? 0.7 : 10;
}

export function run(screen, query) {
  const path = query.get("path") ?? "";
  const watched = screen.watch(() => get("run", { path }), pause);
  const act = screen.action(async (verb) => {
    await post(`run/${verb}`, { path });
    if (verb === "dismiss") location.hash = "#/runs";
    else await watched.again();
  });
  const charts = curves(screen);
  const exports = exporter(screen, path, watched.again);

  const actions = (now) => [
    isLive(now) &&
      button(now.status === "stopping" ? "Stop at once" : "Stop", () => act.run("stop")),
    !isLive(now) &&
      now.plan &&
      now.status !== "finished" &&
      button("Resume", () => act.run("resume"), { class: "primary" }),
    !isLive(now) &&
      !now.plan &&
      now.job && [
        button("Remove from the list", () => act.run("dismiss")),
        h("a.button.primary", { href: "#/train" }, "Back to the form"),
      ],
    now.status === "finished" &&
      h("a.button.primary", { href: address("chat", { model: now.path }) }, "Chat with it"),
  ];

  function standing(now) {
    const { step, steps, latest } = now;
    return h(
      "section.card",
      { "aria-label": "Progress" },
      figures([
        ["Step", `${whole(step)} of ${whole(steps)}`],
        "reward" in latest ? ["Reward", figure(latest.reward)] : ["Loss", figure(latest.loss)],
        ["Time left", duration(secondsLeft(now))],
        ["Tokens a second", whole(latest.tokens_per_second)],
        [memoryTitle(now), memory(latest.peak_memory_bytes)],
      ]),
      meter("Steps done", step / steps),
    );
  }

  function content(now) {
    const isPreparing = isLive(now) && (now.status !== "running" || !now.step);
    const waiting = now.status === "stopping" ? "Writing a checkpoint" : "Getting ready";
    return [
      heading(
        now.name,
        [
          statusBadge(now),
          " ",
          [now.model, now.method, moment(now.created)].filter(Boolean).join(" · "),
        ],
        actions(now),
      ),
      problem(act.error),
      !isLive(now) &&
        (now.status in ENDINGS && now.plan ? note(ENDINGS[now.status]) : problem(now.error)),
      h(
        "div.stack",
        now.job?.notices.map((text) => note(text)),
      ),
      isPreparing &&
        h("section.card", progress({ running: true, lines: now.job?.lines ?? [] }, waiting)),
      now.plan && standing(now),
      charts(now),
      now.command &&
        h(
          "div.columns",
          now.status === "finished" && exports(now),
          card(
            "Details",
            now.plan && planFacts(now.plan),
            codeBlock("The same in a terminal", now.command),
          ),
        ),
    ];
  }

  return () => [h("a.back", { href: "#/runs" }, "← All runs"), shown(watched, content)];
}
