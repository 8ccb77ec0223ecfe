// Parses the numbers under Options. An empty field gives null, for the default.

export const NUMBER_FIELDS = {
  temperature: { label: "Temperature", min: 0, max: 10, isWhole: false },
  max_tokens: { label: "Max tokens", min: 1, max: 2 ** 24, isWhole: true },
  context: { label: "Context length", min: 256, max: 2 ** 24, isWhole: true },
};

/** Returns `{value}` or `{problem}`. `1.000` tokens is refused, as it may mean one or a thousand. */
export function parseNumber(name, typed) {
  const { label, min, max, isWhole } = NUMBER_FIELDS[name];
  const text = String(typed ?? "").trim();
  if (!text) return { value: null };
  const isWellFormed = (isWhole ? /^\d+$/ : /^\d*[.,]?\d*$/).test(text);
  const value = Number(text.replace(",", "."));
  if (isWellFormed && value >= min && value <= max) return { value };
  const kind = isWhole ? "a whole number in digits only," : "a number";
  return { problem: `${label} must be ${kind} from ${min} to ${max}` };
}
