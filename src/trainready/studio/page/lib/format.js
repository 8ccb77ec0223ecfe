// Figures and names as people read them.

const NONE = "–";
const known = (show) => (value) => (value == null ? NONE : show(value));
const style = (options) => known(new Intl.NumberFormat("en", options).format);
const significant = style({ maximumSignificantDigits: 4 });
const dated = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "short" });

export const whole = style({ maximumFractionDigits: 0 });
export const compact = style({ notation: "compact", maximumSignificantDigits: 3 });

export const figure = known((value) => {
  const size = Math.abs(value);
  return size && (size < 0.001 || size >= 1e6)
    ? value.toExponential(2).replace(/\.?0+e/, "e")
    : significant(value);
});

export const memory = known((bytes) =>
  bytes >= 2 ** 30 ? `${(bytes / 2 ** 30).toFixed(1)} GiB` : `${Math.round(bytes / 2 ** 20)} MiB`,
);

export const fileSize = known((bytes) =>
  bytes >= 1e9 ? `${(bytes / 1e9).toFixed(1)} GB` : `${Math.ceil(bytes / 1e6)} MB`,
);

export const duration = known((seconds) => {
  const minutes = Math.round(seconds / 60);
  if (seconds < 90) return `${Math.round(seconds)} s`;
  return minutes < 60 ? `${minutes} min` : `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
});

export const moment = (text) =>
  Number.isNaN(Date.parse(text)) ? NONE : dated.format(new Date(text));
export const some = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;
export const baseName = (path) => path.split(/[/\\]/).pop();
export const spaced = (name) => name.replaceAll("_", " ");
export const capital = (text) =>
  text.replace(/^[a-z](?=[a-z']*( |$))/, (first) => first.toUpperCase());

/** With escapes for what would hide itself, or turn the text around. */
export const visible = (text) =>
  text.replace(
    /(?![\n\t])[\p{Cc}\p{Cf}]/gu,
    (found) => `\\u{${found.codePointAt(0).toString(16)}}`,
  );
