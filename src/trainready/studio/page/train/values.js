// The form's values: text by option name, with one value a line for a repeatable option.
// These functions return new values, and change nothing.

export const BLANK_FORM = { model: "", data: "" };
// These describe a file, so they would be wrong for the next one.
const ABOUT_THE_FILE = ["columns", "shape", "subset", "split", "encoding", "data_weights"];
const REPEATABLE_ROLES = ["input", "image", "ignore"];

const allLines = (text = "") => text.split("\n");
export const lines = (text) =>
  allLines(text)
    .map((line) => line.trim())
    .filter(Boolean);

/** Returns the rows of the data picker. One that waits to be filled has a blank path. */
export function sourceRows(values) {
  const weights = allLines(values.data_weights);
  return allLines(values.data).map((path, index) => ({ path, weight: weights[index] ?? "" }));
}

export const sourcesOf = (values) => lines(values.data);

export function withRows(values, rows) {
  const join = (key) => rows.map((row) => row[key]).join("\n");
  return { ...values, data: join("path"), data_weights: join("weight") };
}

/**
 * Changes the sources. What described a source that is gone goes too, unless it also describes one
 * that stays. `tables` has the sources' previews.
 */
export function withSources(values, rows, tables = {}) {
  const before = sourcesOf(values);
  const kept = before.filter((source) => rows.some(({ path }) => path.trim() === source));
  const changed = withRows(values, rows);
  if (kept.length === before.length) return changed;
  if (kept.length === 0) {
    return { ...changed, ...Object.fromEntries(ABOUT_THE_FILE.map((name) => [name, ""])) };
  }
  const keptTables = kept.map((source) => tables[source]);
  if (!keptTables.every(Boolean)) return changed; // the dry run names whatever no longer applies
  const columns = keptTables.flatMap((table) => table.columns);
  const entries = new Set(columns.flatMap((column) => entriesOf(values, column)));
  const hadSheet = before.some((source) => tables[source]?.sheets.includes(values.subset));
  const hasSheet = keptTables.some(({ sheets }) => sheets.includes(values.subset));
  const subset = hadSheet && !hasSheet ? "" : values.subset;
  return { ...changed, columns: [...entries].join("\n"), subset };
}

/** Returns the `ROLE=NAME` entries that name a column. */
function entriesOf(values, column) {
  return lines(values.columns).filter(
    (entry) => entry in column.entries || entry.slice(entry.indexOf("=") + 1) === column.key,
  );
}

/** Returns the role that the user gave a column, or "". */
export function chosenRole(values, column) {
  const [entry] = entriesOf(values, column);
  return entry ? (column.entries[entry] ?? entry.split("=")[0]) : "";
}

/** Gives a column a role, and takes that role from the table's other columns. "" leaves it to detection. */
export function withRole(values, table, column, role) {
  const losesRole = (other) =>
    other === column || (chosenRole(values, other) === role && !REPEATABLE_ROLES.includes(role));
  const dropped = table.columns.filter(losesRole).flatMap((other) => entriesOf(values, other));
  const entries = lines(values.columns).filter((entry) => !dropped.includes(entry));
  if (role) entries.push(`${role}=${column.key}`);
  return { ...values, columns: entries.join("\n") };
}

export function methodOf(options, values) {
  return values.method || options.find(({ name }) => name === "method").default;
}

/** Returns the options that apply to the selected method. */
export function optionsForMethod(options, values) {
  const method = methodOf(options, values);
  return options.filter(({ methods }) => !methods || methods.includes(method));
}

/** Returns the form's values, without blank ones and those that the method does not use. */
export function valuesToSend(options, values) {
  const rows = sourceRows(values).filter(({ path }) => path.trim());
  const all = withRows(values, rows);
  if (rows.length < 2) all.data_weights = "";
  all.reward = [...lines(values.reward), ...lines(values.typed_reward)].join("\n");
  const used = optionsForMethod(options, values).filter(({ name }) => all[name]?.trim());
  return Object.fromEntries(used.map(({ name }) => [name, all[name]]));
}
