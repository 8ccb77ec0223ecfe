// GRPO's rewards: a list of the built-in ones, and of the functions in the user's Python files.

import { get } from "../lib/api.js";
import { checkbox, input, whenLoaded } from "../lib/components.js";
import { h } from "../lib/dom.js";
import { fieldError, invalidProps, optionLabel } from "./messages.js";
import { lines } from "./values.js";

/** Returns a function that draws the list. It is loaded only once a method needs it. */
export function rewardPicker(screen, form) {
  let listing = null;

  function list(rewards) {
    const chosen = lines(form.values.reward);
    const unlisted = chosen.filter((name) => !rewards.some((reward) => reward.name === name));
    const entries = [...rewards, ...unlisted.map((name) => ({ name }))].map(({ name, help }) => {
      const onChange = (isChecked) => {
        const names = isChecked ? [...chosen, name] : chosen.filter((each) => each !== name);
        form.setValue("reward", names.join("\n"));
      };
      const box = checkbox(chosen.includes(name), onChange, { name: "reward" });
      return h("li", h("label.check", box, h("span", h("b", name), h("small", help))));
    });
    return h("ul", entries);
  }

  return () => {
    listing ??= screen.poll(() => get("rewards"));
    const error = form.errors.reward;
    return h(
      "fieldset.rewards",
      h("legend", optionLabel("reward")),
      h(
        "small",
        "A completion's scores are added up. Your own functions run with your permissions.",
      ),
      whenLoaded(listing, list),
      input(form.values.typed_reward ?? "", (text) => form.setValue("typed_reward", text), {
        "aria-label": "Another reward",
        placeholder: "Another: FILE.py or FILE.py:FUNCTION",
        ...invalidProps("reward", error),
      }),
      fieldError(error),
    );
  };
}
