// Which runs the user compares, and in which colours. The browser keeps the choice.

import { loadSetting, saveSetting } from "../lib/storage.js";

const COLOURS = [0, 1, 2, 3, 4, 5];
const DEFAULT_SIZE = 3;

export const MAX_SELECTED = COLOURS.length;

/** Returns the user's own choice as a map from paths to colours, or null if there is none yet. */
function loadChoice() {
  const pairs = JSON.parse(loadSetting("compared"));
  return pairs && new Map(pairs);
}

const saveChoice = (choice) => saveSetting("compared", JSON.stringify([...choice]));

/** Returns the colour of each selected run, by its path. By default the newest runs are selected. */
export function selectionAmong(runs) {
  const paths = runs.filter((run) => run.step).map((run) => run.path);
  const choice = loadChoice();
  const present = [...(choice ?? [])].filter(([path]) => paths.includes(path));
  if (present.length > 0 || choice?.size === 0) return new Map(present);
  return new Map(paths.slice(0, DEFAULT_SIZE).map((path, colour) => [path, colour]));
}

export function setSelected(selection, path, isSelected) {
  const choice = new Map(selection);
  const usedColours = [...choice.values()];
  const freeColour = COLOURS.find((colour) => !usedColours.includes(colour));
  if (isSelected) choice.set(path, freeColour);
  else choice.delete(path);
  saveChoice(choice);
}

/** Keeps a renamed run selected. */
export function followRename(oldPath, newPath) {
  const choice = loadChoice();
  if (!choice?.has(oldPath)) return;
  saveChoice([...choice].map(([path, colour]) => [path === oldPath ? newPath : path, colour]));
}
