// Text that the browser stores. If the browser blocks storage, it is kept in memory instead.

function store(area) {
  const fallback = new Map();
  return {
    save(name, text) {
      try {
        window[area].setItem(`trainready.${name}`, text);
        fallback.delete(name);
      } catch {
        fallback.set(name, text);
      }
    },
    load(name) {
      try {
        return fallback.get(name) ?? window[area].getItem(`trainready.${name}`);
      } catch {
        return null;
      }
    },
  };
}

// Settings are shared by all tabs.
export const { save: saveSetting, load: loadSetting } = store("localStorage");

// A draft is what the user has typed but not sent. It belongs to one tab, and survives a reload.
export const { save: saveDraft, load: loadDraft } = store("sessionStorage");
