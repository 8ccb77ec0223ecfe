// Machine: what there is, what was planned for it, whether that is proven, and what is wrong.

import { get, post } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { button, card, heading, note, problem, progress, shown } from "../lib/parts.js";
import { devices } from "./devices.js";
import { findings } from "./doctor.js";
import { evidence } from "./evidence.js";
import { plan } from "./plan.js";

const DOING = { install: "Installing", verify: "Verifying", doctor: "Repairing" };
// These take a process each, and so they are asked once, and again only after a change.
const kept = new Map();

async function once(name) {
  if (!kept.has(name)) kept.set(name, await get(name));
  return kept.get(name);
}

export function machine(screen) {
  const load = screen.watch(
    () => get("load"),
    () => 2,
  );
  const [planned, doctor] = ["plan", "doctor"].map((name) => screen.watch(() => once(name)));
  const lookAgain = () => {
    kept.clear();
    planned.again();
    doctor.again();
    screen.redraw();
  };
  let followed = null;
  const environment = screen.watch(
    async () => {
      const now = await get("environment");
      if (now.chore?.running) {
        followed = now.chore.id;
        kept.clear();
      } else if (
        followed &&
        environment.value?.chore?.id === followed &&
        environment.value.chore.running
      )
        lookAgain();
      return now;
    },
    (now) => (now.chore?.running ? 1 : null),
  );
  const start = screen.action(async (name) => {
    const chore = await post("chore", { name });
    followed = chore.id;
    environment.value = { ...environment.value, chore };
    await environment.again();
  });
  const stop = screen.action((id) => post("job/stop", { id }));

  function work(chore) {
    const { running, result } = chore;
    return card(
      ["Work on the environment", running && button("Stop", () => stop.run(chore.id))],
      progress(chore, DOING[chore.command.split(" ")[1]]),
      result?.passed === false && problem({ message: result.cause, hint: result.hint }),
      !running &&
        !chore.error &&
        result?.passed !== false &&
        note(`\`${chore.command}\` has finished.`, "good"),
    );
  }

  return () => {
    if (load.error?.status === 401) return [heading("Machine"), problem(load.error)];
    const chore = environment.value?.chore;
    const choreButton = (text, name, props) =>
      button(text, () => start.run(name), { disabled: chore?.running, ...props });
    const repairable = doctor.value?.findings.some((each) => each.repairable);
    const isBroken = doctor.value?.findings.some((each) => each.severity === "error");
    const isInstalled = environment.value && !environment.value.problem;
    return [
      heading(
        "Machine",
        "What you have, and whether it is proven to train.",
        environment.value?.evidence?.passed &&
          h("a.button.primary", { href: "#/train" }, "Train a model"),
      ),
      problem(start.error ?? stop.error),
      chore && chore.id === followed && work(chore),
      h("div.stack", shown(load, devices)),
      h(
        "div.columns",
        h(
          "div.stack",
          card(
            [
              "Doctor",
              button(doctor.busy ? "Checking…" : "Check again", lookAgain),
              repairable && choreButton("Repair", "repair", { class: "primary" }),
            ],
            shown(doctor, (now) => findings(now.findings), "Looking the environment over"),
          ),
          card(
            ["Evidence", isInstalled && choreButton("Verify again", "verify")],
            shown(environment, (now) =>
              evidence(now, choreButton("Install", "install", { class: "primary" }), isBroken),
            ),
          ),
        ),
        h(
          "div.stack",
          card(
            [
              "Plan",
              isInstalled &&
                choreButton("Install updates", "install", { title: "trainready install" }),
            ],
            shown(planned, (found) => plan(found, environment.value?.evidence?.versions.torch)),
          ),
        ),
      ),
    ];
  };
}
