// What the user has typed or chosen in Chat but not sent. It survives a reload of its tab.

import { loadDraft, saveDraft } from "../lib/storage.js";

/** Returns the draft of that name. Its `value` is `empty` until something is stored. */
export function chatDraft(name, empty = null) {
  return {
    get value() {
      return JSON.parse(loadDraft(`chat.${name}`) ?? "null") ?? empty;
    },
    set: (value) => saveDraft(`chat.${name}`, JSON.stringify(value)),
    update(fields) {
      this.set({ ...this.value, ...fields });
    },
  };
}
