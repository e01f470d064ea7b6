// Converts between what is typed into a control and a field's value. Text that could mean two things is refused.

function number(text) {
  const [top, bottom = 1, ...rest] = text.split("/");
  if (!top.trim() || rest.length || !Number.isFinite(top / bottom)) throw new Error(`“${text}” is no number.`);
  return top / bottom;
}

const THOUSANDS = /^[1-9]\d{0,2}(,\d{3})+$/;

function single(text) {
  if (THOUSANDS.test(text)) throw new Error(`“${text}” can be read in two ways. Write it with a decimal point, or without the comma.`);
  return number(text.replace(/^([-+]?\d+),(\d+)$/, "$1.$2"));
}

function integer(text) {
  const digits = THOUSANDS.test(text) ? text.replaceAll(",", "") : text;
  if (!/^-?\d+$/.test(digits)) throw new Error(`“${text}” is no whole number.`);
  // A seed may have more digits than a JavaScript number holds.
  return Number.isSafeInteger(+digits) ? +digits : JSON.rawJSON(digits);
}

const entries = (text) => text.split(/[\s,;x×[\]()]+/).filter(Boolean);

function numbers(text, whole = text) {
  const [doubtful] = text.match(/(?<![\d,./])-?\d+,\d+(?![\d./]|,\d)/) ?? [];
  if (doubtful && !whole.includes(".") && !text.includes("[")) {
    throw new Error(`“${doubtful}” could be one number or two. Write ${doubtful.replace(",", ".")} for one, or ${doubtful.replace(",", ", ")} for two.`);
  }
  return entries(text).map(number);
}

// Rows lie between semicolons. JSON works too, and is what values of any other shape are shown as.
const orJson = (read) => (text) => (text.startsWith("[") ? JSON.parse(text) : read(text));
const rows = (text) => text.split(";").filter((row) => row.trim());
const READERS = {
  number: single,
  integer,
  numbers,
  integers: (text) => (/\d/.test(text) ? entries(text).map(integer) : text),
  number_or_array: (text) => (/^[^\s;[]+$/.test(text) && text.split(",").length < 3 ? single(text) : numbers(text)),
  rows: orJson((text) => rows(text).map((row) => numbers(row, text))),
  pairs: orJson((text) => rows(text).map((pair) => pair.split("to").map((end) => numbers(end, text)))),
  columns: orJson((text) => text.split(",").map((name) => name.trim()).filter(Boolean)),
  words: (text) => text.split(/[\s,]+/).filter(Boolean),
  switch: (text) => text === "true",
  json: JSON.parse,
};

// Throws if the text cannot be read. Empty text stands for the default, which is undefined.
export function valueOf(control) {
  const { type } = control.dataset;
  const text = control.options ? control.value : control.value.trim();
  return text ? (READERS[type] ?? String)(text) : undefined;
}

const depth = (value) => (Array.isArray(value) ? 1 + depth(value[0]) : 0);
const isPlainName = (name) => typeof name === "string" && /^[^\s,[]([^,]*[^\s,])?$/.test(name);

export function textOf(type, value) {
  const listed = (each) => each.join(", ");
  if (value === undefined || value === null) return "";
  if (typeof value !== "object") return String(value);
  if (type === "rows" && depth(value) === 2) return value.map(listed).join("; ");
  if (type === "pairs" && depth(value) === 3) return value.map((pair) => pair.map(listed).join(" to ")).join("; ");
  const isFlat = type === "columns" ? depth(value) === 1 && value.every(isPlainName) : depth(value) === 1 && type !== "rows";
  return isFlat ? listed(value) : JSON.stringify(value);
}
