// A table's first rows, with a tick over each column that is a feature.
import { element } from "./page.js";

// `choice` has the request's `columns`, `labels` and `groups`. `onChosen` gets the new `columns`.
export function showPreview(place, { columns = [], first_rows: rows = [] }, choice, onChosen) {
  place.hidden = !rows.length;
  if (!rows.length) return;
  const counts = Map.groupBy(columns, ({ name }) => name);
  const positions = new Map(columns.map(({ name }, at) => [name, at]));
  const position = (key) => (typeof key === "number" ? (key + columns.length) % columns.length : positions.get(key));
  // Columns of one name can be told apart only by position.
  const key = (at) => (counts.get(columns[at].name).length > 1 ? at : columns[at].name);
  const [label, group] = [choice.labels, choice.groups].map(position);
  const isUsual = (at) => columns[at].dtype !== "string" && !columns[at].is_index && at !== label && at !== group;
  const keys = Array.isArray(choice.columns) ? choice.columns : [...columns.keys()].filter(isUsual).map(key);
  const features = new Set(keys.map(position).filter((at) => at !== label));

  function toggle(at) {
    if (features.has(at)) return onChosen(keys.filter((each) => position(each) !== at));
    // It goes to its place in the file, so that a tick that is taken back changes no order.
    const next = keys.findIndex((each) => position(each) > at);
    onChosen(keys.toSpliced(next < 0 ? keys.length : next, 0, key(at)));
  }

  const className = (at) => (at === label || at === group ? "named" : features.has(at) ? "" : "unused");
  const heads = rows[0].map((_, at) => {
    const { name } = columns[at];
    const tick = element("input", { type: "checkbox", checked: features.has(at), disabled: at === label, ariaLabel: `Feature ${name}`, onchange: () => toggle(at) });
    const role = [features.has(at) && "feature", at === label && "labels", at === group && "groups"].filter(Boolean).join(", ");
    return element("th", { className: className(at) }, element("label", {}, tick, name), element("small", {}, role || "not used"));
  });
  const lines = rows.map((row) => element("tr", {}, ...row.map((cell, at) => element("td", { className: className(at) }, cell))));
  const more = columns.length > heads.length ? element("th", {}, `and ${(columns.length - heads.length).toLocaleString()} more`) : "";
  const focused = [...place.querySelectorAll("input")].indexOf(document.activeElement);
  place.querySelector("table").replaceChildren(element("thead", {}, element("tr", {}, ...heads, more)), element("tbody", {}, ...lines));
  place.querySelectorAll("input")[focused]?.focus({ preventScroll: true });
}
