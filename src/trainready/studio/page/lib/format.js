// Formats numbers, dates and names for display. A missing number is shown as a dash.

const MISSING = "–";
const GIB = 2 ** 30;
const MIB = 2 ** 20;

function numberFormat(options) {
  const { format } = new Intl.NumberFormat("en", options);
  return (value) => (value == null ? MISSING : format(value));
}

const fourDigits = numberFormat({ maximumSignificantDigits: 4 });
const dateFormat = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "short" });

export const integer = numberFormat({ maximumFractionDigits: 0 });
export const compact = numberFormat({ notation: "compact", maximumSignificantDigits: 3 });

/** Formats with four significant digits, or with an exponent if very small or very large. */
export function decimal(value) {
  if (value == null) return MISSING;
  const size = Math.abs(value);
  if (size !== 0 && (size < 0.001 || size >= 1e6)) {
    return value.toExponential(2).replace(/\.?0+e/, "e");
  }
  return fourDigits(value);
}

export const memoryUnit = (bytes) => (bytes >= GIB ? GIB : MIB);

export function memorySize(bytes) {
  if (bytes == null) return MISSING;
  return bytes >= GIB ? `${(bytes / GIB).toFixed(1)} GiB` : `${Math.round(bytes / MIB)} MiB`;
}

export function fileSize(bytes) {
  if (bytes == null) return MISSING;
  if (bytes >= 1e9) return `${(bytes / 1e9).toFixed(1)} GB`;
  return `${Math.max(Math.round(bytes / 1e6), 1)} MB`;
}

export function duration(seconds) {
  if (seconds == null) return MISSING;
  if (seconds < 90) return `${Math.round(seconds)} s`;
  const minutes = Math.round(seconds / 60);
  return minutes < 60 ? `${minutes} min` : `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
}

export function dateTime(text) {
  return Number.isNaN(Date.parse(text)) ? MISSING : dateFormat.format(new Date(text));
}

export const plural = (count, noun) => `${integer(count)} ${noun}${count === 1 ? "" : "s"}`;
export const baseName = (path) => path.split(/[/\\]/).pop();
export const withSpaces = (name) => name.replaceAll("_", " ");

/** Joins the parts that are not empty, null or false. */
export const joinPresent = (parts, separator = " · ") => parts.filter(Boolean).join(separator);

/** Capitalises the first word, unless it looks like a file name or an identifier. */
export function capitalize(text) {
  return text.replace(/^[a-z](?=[a-z']*( |$))/, (first) => first.toUpperCase());
}

/** Escapes control characters, which could otherwise hide text or reverse its direction. */
export function escapeControls(text) {
  const escape = (character) => `\\u{${character.codePointAt(0).toString(16)}}`;
  return text.replace(/(?![\n\t])[\p{Cc}\p{Cf}]/gu, escape);
}
