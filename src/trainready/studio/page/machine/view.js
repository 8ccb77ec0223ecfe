// The Machine view: the hardware, the install plan, the last verification and doctor's findings.
// A "chore" is the server's name for a background job that installs, verifies or repairs.

import { get, post } from "../lib/api.js";
import {
  button,
  card,
  errorBox,
  jobProgress,
  note,
  pageHeader,
  primaryLink,
  whenLoaded,
} from "../lib/components.js";
import { h } from "../lib/dom.js";
import { deviceCards } from "./devices.js";
import { findingList } from "./doctor.js";
import { evidenceDetails } from "./evidence.js";
import { planDetails } from "./plan.js";

const ACTIVITIES = { install: "Installing", verify: "Verifying", doctor: "Repairing" };
const LOAD_POLL_SECONDS = 2;
const CHORE_POLL_SECONDS = 1;

// `plan` and `doctor` are slow, so their results are cached until the environment changes.
const cache = new Map();

async function getCached(path) {
  if (!cache.has(path)) cache.set(path, await get(path));
  return cache.get(path);
}

export function machineView(screen) {
  let shownChoreId = null; // the last chore that ran while this view was open

  const load = screen.poll(
    () => get("load"),
    () => LOAD_POLL_SECONDS,
  );
  const plan = screen.poll(() => getCached("plan"));
  const doctor = screen.poll(() => getCached("doctor"));
  const environment = screen.poll(loadEnvironment, ({ chore }) =>
    chore?.running ? CHORE_POLL_SECONDS : null,
  );

  function checkAgain() {
    cache.clear();
    plan.refresh();
    doctor.refresh();
    screen.redraw();
  }

  async function loadEnvironment() {
    const latest = await get("environment");
    const previousChore = environment.value?.chore;
    if (latest.chore?.running) {
      shownChoreId = latest.chore.id;
      cache.clear();
    } else if (previousChore?.running && previousChore.id === shownChoreId) {
      checkAgain(); // the chore has just finished
    }
    return latest;
  }

  const start = screen.action(async (name) => {
    const chore = await post("chore", { name });
    shownChoreId = chore.id;
    environment.value = { ...environment.value, chore };
    await environment.refresh();
  });
  const stop = screen.action((id) => post("job/stop", { id }));

  const isInstalled = () => environment.value && !environment.value.problem;

  function choreButton(text, name, props) {
    const disabled = environment.value?.chore?.running;
    return button(text, () => start.run(name), { disabled, ...props });
  }

  function choreCard(chore) {
    const { id, command, running, error, result } = chore;
    const subcommand = command.split(" ")[1];
    const failedVerification = result?.passed === false;
    const succeeded = !running && !error && !failedVerification;
    return card(
      ["Work on the environment", running && button("Stop", () => stop.run(id))],
      jobProgress(chore, ACTIVITIES[subcommand]),
      failedVerification && errorBox({ message: result.cause, hint: result.hint }),
      succeeded && note(`\`${command}\` has finished.`, "good"),
    );
  }

  function doctorCard() {
    const canRepair = doctor.value?.findings.some((finding) => finding.repairable);
    const checkButton = button(doctor.busy ? "Checking…" : "Check again", checkAgain);
    const repairButton = canRepair && choreButton("Repair", "repair", { class: "primary" });
    return card(
      ["Doctor", checkButton, repairButton],
      whenLoaded(doctor, findingList, "Checking the environment"),
    );
  }

  function verificationCard() {
    const isBroken = doctor.value?.findings.some((finding) => finding.severity === "error");
    const installButton = choreButton("Install", "install", { class: "primary" });
    return card(
      ["Evidence", isInstalled() && choreButton("Verify again", "verify")],
      whenLoaded(environment, (value) => evidenceDetails(value, installButton, isBroken)),
    );
  }

  function planCard() {
    const installedTorch = environment.value?.evidence?.versions.torch;
    const updateButton = choreButton("Install updates", "install", { title: "trainready install" });
    return card(
      ["Plan", isInstalled() && updateButton],
      whenLoaded(plan, (value) => planDetails(value, installedTorch)),
    );
  }

  return () => {
    if (load.error?.status === 401) return [pageHeader("Machine"), errorBox(load.error)];
    const chore = environment.value?.chore;
    const trainLink =
      environment.value?.evidence?.passed && primaryLink("Train a model", "#/train");
    const leftColumn = h("div.stack", doctorCard(), verificationCard());
    return [
      pageHeader("Machine", "Your hardware, and whether it is ready to train.", trainLink),
      errorBox(start.error ?? stop.error),
      chore && chore.id === shownChoreId && choreCard(chore),
      h("div.stack", whenLoaded(load, deviceCards)),
      h("div.columns", leftColumn, h("div.stack", planCard())),
    ];
  };
}
