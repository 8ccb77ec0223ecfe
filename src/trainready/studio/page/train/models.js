// The model picker: choose from studio's folders or the Hub cache, or search the Hub.

import { get } from "../lib/api.js";
import { button, emptyState, errorBox, input, loading, whenLoaded } from "../lib/components.js";
import { h } from "../lib/dom.js";
import { compact, joinPresent } from "../lib/format.js";
import { fitEstimates } from "./fit.js";
import { fieldError, invalidProps } from "./messages.js";

const STARTER_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct";
const SOURCE_LABELS = { folder: "in your folder", cache: "downloaded", hub: "on the Hub" };

function modelLabel({ name, source, parameters, downloads, gated }, fit) {
  const details = joinPresent([
    parameters && `${compact(parameters)} parameters`,
    SOURCE_LABELS[source],
    downloads > 1 && `${compact(downloads)} downloads`,
    gated && "gated",
  ]);
  const reason = fit.reason && h("small", { title: fit.reason }, fit.reason);
  return [
    h("span", h("b", name), h("small", details), reason),
    h("span.fit", fit.badge, h("small", fit.detail)),
  ];
}

/** Returns a function that draws the picker. */
export function modelPicker(screen, form) {
  const onSelect = (name) => form.setValue("model", name);
  const localModels = screen.poll(() => get("models"));
  let searchResults = null;
  const search = screen.action(async (text) => {
    searchResults = null;
    if (text.trim()) searchResults = await get("models", { search: text });
  });
  const listed = () => [...(searchResults ?? []), ...(localModels.value ?? [])];
  const fits = fitEstimates(screen, form, () => listed().map(({ name }) => name));

  function modelList(label, models, selected) {
    const entries = models.map((model) => {
      const props = { class: "choice", "aria-pressed": String(model.name === selected) };
      const choice = button(
        modelLabel(model, fits.of(model.name)),
        () => onSelect(model.name),
        props,
      );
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
        name: "model",
        ...invalidProps("model", form.errors.model),
        "aria-label": "Model name",
        placeholder: "Hub name, folder or search",
      }),
      h("button", { disabled: !selected.trim() }, "Search the Hub"),
    );
  }

  function hubList(selected) {
    if (!searchResults) return null;
    if (searchResults.length === 0)
      return h("p.muted", "The Hub has no language model of that name.");
    return modelList("Models on the Hub", searchResults, selected);
  }

  function localList(models, selected) {
    if (models.length > 0) return modelList("Models on this machine", models, selected);
    if (selected) return null;
    const suggestion = button("Start with a small one", () => onSelect(STARTER_MODEL));
    return emptyState("No model is on this machine yet", suggestion);
  }

  return () => {
    const selected = form.values.model;
    return [
      searchBar(selected),
      fieldError(form.errors.model),
      search.busy && loading("Searching"),
      errorBox(search.error),
      hubList(selected),
      whenLoaded(localModels, (models) => localList(models, selected)),
      fits.caption(),
    ];
  };
}
