// Choosing a model: from the folders, from the Hub's cache, or by a search.

import { get } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { compact } from "../lib/format.js";
import { badge, button, empty, input, loading, problem, shown } from "../lib/parts.js";

const SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct";
const SOURCES = { folder: "in your folder", cache: "downloaded", hub: "on the Hub" };
const FITS = {
  lora: ["should fit", "good"],
  qlora: ["needs qlora", "warning"],
  none: ["too large", "bad"],
};

export function modelPicker(screen, choose) {
  const local = screen.watch(() => get("models"));
  let hits = null;
  const search = screen.action(async (words) => {
    hits = null;
    if (words.trim()) hits = await get("models", { search: words });
  });

  function choice(chosen, { name, source, parameters, downloads, gated, fit }) {
    const about = [
      parameters && `${compact(parameters)} parameters`,
      SOURCES[source],
      downloads > 1 && `${compact(downloads)} downloads`,
      gated && "gated",
    ];
    const content = [
      h("span", h("b", name), h("small", about.filter(Boolean).join(" · "))),
      fit && badge(...FITS[fit]),
    ];
    return h(
      "li",
      button(content, () => choose(name), {
        class: "choice",
        "aria-pressed": String(name === chosen),
      }),
    );
  }

  return (chosen) => {
    const list = (label, models) =>
      h(
        "ul.choices",
        { "aria-label": label },
        models.map((each) => choice(chosen, each)),
      );
    const onsubmit = (event) => {
      event.preventDefault();
      search.run(chosen);
    };
    return [
      h(
        "form.joined",
        { onsubmit },
        input(chosen, choose, {
          "aria-label": "Model name",
          placeholder: "Hub name, folder or search",
        }),
        h("button", { disabled: !chosen.trim() }, "Search the Hub"),
      ),
      search.busy && loading("Searching"),
      problem(search.error),
      hits &&
        (hits.length
          ? list("Models on the Hub", hits)
          : h("p.quiet", "The Hub has no text model of that name.")),
      shown(local, (models) =>
        models.length
          ? list("Models on this machine", models)
          : !chosen &&
            empty(
              "No model is on this machine yet",
              button("Start with a small one", () => choose(SMALL_MODEL)),
            ),
      ),
    ];
  };
}
