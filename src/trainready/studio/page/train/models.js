// The model picker: choose from studio's folders or the Hub cache, or search the Hub.

import { get } from "../lib/api.js";
import {
  badge,
  button,
  emptyState,
  errorBox,
  input,
  loading,
  whenLoaded,
} from "../lib/components.js";
import { h } from "../lib/dom.js";
import { compact, joinPresent } from "../lib/format.js";

const STARTER_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct";
const SOURCE_LABELS = { folder: "in your folder", cache: "downloaded", hub: "on the Hub" };
const FIT_BADGES = {
  lora: ["should fit", "good"],
  qlora: ["needs QLoRA", "warning"],
  none: ["too large", "bad"],
};

function modelLabel({ name, source, parameters, downloads, gated, fit }) {
  const details = joinPresent([
    parameters && `${compact(parameters)} parameters`,
    SOURCE_LABELS[source],
    downloads > 1 && `${compact(downloads)} downloads`,
    gated && "gated",
  ]);
  return [h("span", h("b", name), h("small", details)), fit && badge(...FIT_BADGES[fit])];
}

/** Returns a function that draws the picker, given the selected model's name. */
export function modelPicker(screen, onSelect) {
  const localModels = screen.poll(() => get("models"));
  let searchResults = null;
  const search = screen.action(async (text) => {
    searchResults = null;
    if (text.trim()) searchResults = await get("models", { search: text });
  });

  function modelList(label, models, selected) {
    const entries = models.map((model) => {
      const props = { class: "choice", "aria-pressed": String(model.name === selected) };
      const choice = button(modelLabel(model), () => onSelect(model.name), props);
      return h("li", choice);
    });
    return h("ul.choices", { "aria-label": label }, entries);
  }

  function searchBar(selected) {
    const onsubmit = (event) => {
      event.preventDefault();
      search.run(selected);
    };
    return h(
      "form.search-bar",
      { onsubmit },
      input(selected, onSelect, {
        "aria-label": "Model name",
        placeholder: "Hub name, folder or search",
      }),
      h("button", { disabled: !selected.trim() }, "Search the Hub"),
    );
  }

  function hubList(selected) {
    if (!searchResults) return null;
    if (searchResults.length === 0) return h("p.muted", "The Hub has no text model of that name.");
    return modelList("Models on the Hub", searchResults, selected);
  }

  function localList(models, selected) {
    if (models.length > 0) return modelList("Models on this machine", models, selected);
    if (selected) return null;
    const suggestion = button("Start with a small one", () => onSelect(STARTER_MODEL));
    return emptyState("No model is on this machine yet", suggestion);
  }

  return (selected) => [
    searchBar(selected),
    search.busy && loading("Searching"),
    errorBox(search.error),
    hubList(selected),
    whenLoaded(localModels, (models) => localList(models, selected)),
  ];
}
