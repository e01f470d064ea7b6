// Fills the lists of tensors and of a dataset's parts from the chosen uploads.
import { described } from "./drop.js";
import { element } from "./page.js";

// `groups` maps titles to lists of [value, text]. The first choice, which is the default, stays.
function offer(select, upload, groups) {
  if (select.offered === upload) return;
  select.offered = upload;
  const filled = Object.entries(groups()).filter(([, choices]) => choices.length);
  select.replaceChildren(select.options[0], ...filled.map(([label, choices]) => {
    const group = element("optgroup", { label });
    for (const [value, text] of choices) group.append(new Option(text, value));
    return group;
  }));
}

export function offerTensors(select, model) {
  offer(select, model, () => {
    const { inputs = [], outputs = [], tensors = [] } = model ?? {};
    const isRole = (alias) => alias.startsWith("@");
    const inner = tensors.map((tensor) => {
      const notes = [tensor.depth === null ? "" : `depth ${tensor.depth}`, ...tensor.aliases.filter(isRole)];
      return [tensor.name, [described(tensor), ...notes].filter(Boolean).join(", ")];
    });
    const [title, ports] = select.name.endsWith("input") ? ["Inputs", inputs] : ["Outputs", outputs];
    const roles = [...new Set(tensors.flatMap(({ aliases }) => aliases))].filter(isRole);
    return { [title]: ports.map((port) => [port.name, described(port)]), "By role": roles.map((role) => [role, role]), "Inside the model": inner };
  });
}

export function offerParts(select, data) {
  offer(select, data, () => {
    const { arrays = [], columns = [], sheets = [] } = data ?? {};
    const Arrays = arrays.map((array) => [array.name, described(array)]);
    if (select.name === "rows.array") return { Arrays, Sheets: sheets.map((name) => [name, name]) };
    return { Arrays, Columns: columns.map(({ name }) => [name, name]) };
  });
}

// Whether the dataset leaves anything to choose with this control. That is so for any other control.
export function hasChoice({ name }, data) {
  const { arrays = [], columns = [], sheets = [] } = data ?? {};
  if (name === "rows.array") return arrays.length + sheets.length > 1;
  if (name === "rows.columns") return columns.length > 1;
  return !["labels", "groups"].includes(name) || arrays.length + columns.length > 1;
}
