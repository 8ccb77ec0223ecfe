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

const hasFailed = (chore) => Boolean(chore?.error) || chore?.result?.passed === false;

export function machineView(screen) {
  let watchedChoreId = null; // the last chore that ran while this view was open

  const load = screen.poll(
    () => get("load"),
    () => LOAD_POLL_SECONDS,
  );
  const environment = screen.poll(loadEnvironment, ({ chore }) =>
    chore?.running ? CHORE_POLL_SECONDS : LOAD_POLL_SECONDS,
  );
  const plan = screen.derive(environmentStamp, () => get("plan"));
  const doctor = screen.derive(environmentStamp, () => get("doctor"));

  /** A chore's start and end count as changes too, since a repair may alter any file. */
  function environmentStamp() {
    if (!environment.value) return environment.error && "unknown";
    const { stamp, chore } = environment.value;
    return [stamp, chore?.id, chore?.running].join();
  }

  function checkAgain() {
    plan.restart();
    doctor.restart();
  }

  async function loadEnvironment() {
    const latest = await get("environment");
    if (latest.chore?.running) watchedChoreId = latest.chore.id;
    return latest;
  }

  const start = screen.action(async (name) => {
    const chore = await post("chore", { name });
    watchedChoreId = chore.id;
    environment.value = { ...environment.value, chore };
    await environment.refresh();
  });
  const stop = screen.action((id) => post("job/stop", { id }));

  const isInstalled = () => environment.value && !environment.value.problem;

  /** Says what has gone wrong since the environment passed its verification, if anything. */
  function laterTrouble() {
    if (doctor.value?.findings.some((finding) => finding.severity === "error")) {
      return "Doctor has found an error since";
    }
    return environment.value?.chore?.result?.passed === false && "a later verification failed";
  }

  function choreButton(text, name, props) {
    const disabled = environment.value?.chore?.running;
    return button(text, () => start.run(name), { disabled, ...props });
  }

  function choreCard(chore) {
    const { id, command, running, result } = chore;
    const subcommand = command.split(" ")[1];
    const failedVerification = result?.passed === false;
    const succeeded = !running && !hasFailed(chore);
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
    const installButton = choreButton("Install", "install", { class: "primary" });
    return card(
      ["Evidence", isInstalled() && choreButton("Verify again", "verify")],
      whenLoaded(environment, (value) => evidenceDetails(value, installButton, laterTrouble())),
    );
  }

  function planCard() {
    const updateButton = choreButton("Install updates", "install", { title: "trainready install" });
    return card(
      ["Plan", isInstalled() && updateButton],
      whenLoaded(plan, (value) => planDetails(value, environment.value)),
    );
  }

  return () => {
    if (load.error?.status === 401) return [pageHeader("Machine"), errorBox(load.error)];
    const chore = environment.value?.chore;
    const isReady = environment.value?.evidence?.passed && !laterTrouble();
    const trainLink = isReady && primaryLink("Train a model", "#/train");
    const showsChore = chore && (chore.id === watchedChoreId || hasFailed(chore));
    const leftColumn = h("div.stack", doctorCard(), verificationCard());
    return [
      pageHeader("Machine", "Your hardware, and whether it is ready to train.", trainLink),
      errorBox(start.error ?? stop.error),
      showsChore && choreCard(chore),
      h("div.stack", whenLoaded(load, deviceCards)),
      h("div.columns", leftColumn, h("div.stack", planCard())),
    ];
  };
}
