// Train: a model, data and settings become `train`'s command, which is shown, tried dry, and started.

import { get, post } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { button, card, codeBlock, heading, problem, shown } from "../lib/parts.js";
import { address } from "../lib/screen.js";
import { dataPicker } from "./data.js";
import { modelPicker } from "./models.js";
import { dryRun, verdict } from "./preview.js";
import { samples } from "./samples.js";
import { applicable, settings, shortcuts } from "./settings.js";

const TYPING_MILLISECONDS = 300;
const typed = { model: "", data: "" }; // it stays while other views are open

export function train(screen) {
  const form = screen.watch(() => get("form"));
  const options = () => applicable(form.value ?? [], typed);
  const isComplete = () => Boolean(typed.model.trim() && typed.data.trim());
  const preview = dryRun(screen);
  const command = screen.watch(async () => {
    if (!isComplete()) return null;
    const wanted = options();
    const answer = await post("command", { options: wanted });
    preview.follow(wanted);
    return answer;
  });
  let timer;
  const set = (name, value) => {
    typed[name] = value;
    clearTimeout(timer);
    preview.wait();
    timer = setTimeout(command.again, TYPING_MILLISECONDS);
    screen.drawNow();
  };
  const start = screen.action(async () => {
    clearTimeout(timer);
    preview.forget();
    const { path } = await post("train", { options: options() });
    delete typed.output;
    location.hash = address("run", { path });
  });
  const models = modelPicker(screen, (name) => set("model", name));
  const data = dataPicker(screen, (path) => set("data", path));

  return () => {
    const lead = heading("Train", "Choose a model and your data. The rest has sensible defaults.");
    if (!form.value) return [lead, shown(form)];
    const isReady = isComplete() && !command.error;
    const job = isReady && preview.job();
    return [
      lead,
      h(
        "div.columns",
        h(
          "div.stack",
          card("Model", models(typed.model)),
          card("Data", data(typed.data)),
          card(
            "Settings",
            settings(form.value, typed, set, {
              ...job?.result?.plan,
              output: command.value?.output,
            }),
          ),
        ),
        h(
          "div.stack",
          card(
            "Before you start",
            !isComplete() &&
              h(
                "p.quiet",
                "With a model and data, this shows whether the run fits, and the command that does the same.",
              ),
            isComplete() && problem(command.error),
            isReady && verdict(job, preview),
            shortcuts(form.value, command.error ?? job?.error),
            isReady && command.value && codeBlock("The same in a terminal", command.value.command),
            problem(start.error),
            button(start.busy ? "Starting…" : "Start training", start.run, {
              class: "primary large",
              disabled: !isReady || Boolean(job?.error),
            }),
          ),
          job?.result?.samples && card("Examples", samples(job.result.samples)),
        ),
      ),
    ];
  };
}
