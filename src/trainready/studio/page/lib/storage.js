// Settings in localStorage. If the browser blocks that, they are kept in memory instead.

const fallback = new Map();

export function saveSetting(name, value) {
  try {
    localStorage.setItem(`trainready.${name}`, value);
  } catch {
    fallback.set(name, value);
  }
}

export function loadSetting(name) {
  try {
    return fallback.get(name) ?? localStorage.getItem(`trainready.${name}`);
  } catch {
    return null;
  }
}
