// The form for a new analysis. Each control changes its own field of the request, and then all show the request again.
import { call } from "./api.js";
import { hasChoice, offerParts, offerTensors } from "./choices.js";
import { Drop, ListDrop } from "./drop.js";
import { textOf, valueOf } from "./notations.js";
import { $, showProblem } from "./page.js";
import { showPreview } from "./preview.js";
import { Request } from "./request.js";

const [form, editor, kind, source] = ["#new", "#request", "#kind", "#source"].map($);
const controls = [...form.querySelectorAll("label[data-kinds] > [name]")];
const SOURCES = { normal: { normal: {} }, grid: { grid: {} }, slice: { slice: {} }, values: { values: [] }, dataset: { dataset: null } };
// Values that the chosen kind or source has no place for, until one that has is chosen again.
let aside = {};
// Changes that were made while the editor held no JSON. They are written once it does.
const waiting = [];

const kindOf = (request) => request.get("kind") ?? kind.options[0].value;
const pointsOf = (request) => [...kind.options].find(({ value }) => value === kindOf(request))?.dataset.points;

function applies({ dataset: { kinds, sources } }, request) {
  const needsData = sources === "dataset slice grid" && !request.get("rows.dataset");
  return kinds.split(" ").includes(kindOf(request)) && (!sources || sources.split(" ").includes(request.source)) && !needsData;
}

function current() {
  try {
    return new Request(editor.value);
  } catch (error) {
    showProblem(new Error(`The request under “More options” is not valid JSON (${error.message}). Mend it there. Your other changes wait until then.`));
    return null;
  }
}

function change(edit, except) {
  waiting.push(edit);
  const request = current();
  if (!request) return;
  for (const each of waiting.splice(0)) each(request);
  editor.value = request.text;
  showProblem(null);
  show(request, except);
}

// Makes an edit that changes which fields the request can have. None of their values is lost by it.
function rearrange(request, edit) {
  const names = () => [
    ...controls.filter((control) => applies(control.parentNode, request)).map(({ name }) => name),
    ...boxes.filter(({ section }) => applies(section, request)).map(({ name }) => name),
  ];
  const before = names();
  for (const name of before) aside[name] = request.get(name);
  for (const name of before) request.set(name, undefined);
  edit();
  for (const name of names()) {
    const control = controls.find((each) => each.name === name && applies(each.parentNode, request));
    const fits = control?.dataset.type !== "choice" || [...control.options].some(({ value }) => value === aside[name]);
    if (fits && aside[name] !== undefined) request.set(name, aside[name]);
  }
}

function setSource(request, name) {
  request.set("points", structuredClone(SOURCES[name]));
  if (["dataset", "slice", "grid"].includes(name) && aside.dataset) request.set("rows.dataset", aside.dataset);
}

function setKind(request, name) {
  const had = pointsOf(request);
  if (had) aside.source = request.source;
  request.set("kind", name);
  const needs = pointsOf(request);
  const usual = aside.dataset ? "dataset" : needs === "needed" ? "normal" : "";
  // Random points are for a first look, and would only mislead a kind that can do without.
  const kept = aside.source === "normal" && needs !== "needed" ? "" : aside.source;
  setSource(request, needs ? kept || usual : "");
}

function setData(request, id, isRefused) {
  aside.dataset = id;
  const keeps = request.source === "grid" || (request.source === "slice" && (id || isRefused));
  setSource(request, keeps ? request.source : id || isRefused ? "dataset" : pointsOf(request) === "needed" ? "normal" : "");
}

const refresh = () => queueMicrotask(() => waiting.length || show(current()));
const data = new Drop($("#dataset"), "dataset", refresh, (id, isRefused) => change((request) => rearrange(request, () => setData(request, id, isRefused))));
const boxes = [...form.querySelectorAll(".drop[data-kinds]")].map((section) => {
  // An upload may end after another kind was chosen.
  const put = (value) => change((request) => (applies(section, request) ? request.set(section.id, value) : (aside[section.id] = value)));
  if (section.dataset.list) return new ListDrop(section, refresh, put);
  return new Drop(section, "model", refresh, (id) => put(id && section.dataset.orValues ? { model: id } : id));
});

function showValue(control, value) {
  const text = textOf(control.dataset.type, value);
  if (control.options && ![...control.options].some((option) => option.value === text)) control.add(new Option(text, text));
  // What was typed stays as it was typed, such as 1/255.
  if (!(control.value && textOf(control.dataset.type, valueOrText(control)) === text)) control.value = text;
  control.ariaInvalid = control !== document.activeElement && Boolean(faultOf(control));
}

function show(request, except) {
  if (!request) return;
  kind.value = kindOf(request);
  $("#question").textContent = kind.selectedOptions[0]?.dataset.question ?? "";
  source.value = request.source;
  source.options[0].hidden = pointsOf(request) === "needed";
  source.parentNode.hidden = data.section.hidden = !pointsOf(request);
  data.show((aside.dataset = request.get("rows.dataset") ?? aside.dataset));
  for (const box of boxes) {
    box.section.hidden = !applies(box.section, request);
    if (box.section.hidden) continue;
    const [value, matrix] = [request.get(box.name), box.section.querySelector(".matrix")];
    if (matrix && matrix !== except) showValue(matrix, value?.model ? undefined : value);
    box.show(matrix && !value?.model ? undefined : value);
  }
  const shown = boxes.filter(({ section }) => !section.hidden);
  for (const control of controls) {
    const value = request.get(control.name);
    control.parentNode.hidden = !applies(control.parentNode, request) || (value === undefined && !hasChoice(control, request.get("rows.dataset") && data.upload));
    if (control.parentNode.hidden || control === except) continue;
    if (control.dataset.type === "tensor") offerTensors(control, (shown.find(({ name }) => control.name.startsWith(`${name}_`)) ?? shown[0])?.upload);
    if (control.dataset.type === "part") offerParts(control, data.upload);
    showValue(control, value?.length === 0 ? undefined : value);
  }
  const choice = { columns: request.get("rows.columns"), labels: request.get("labels"), groups: request.get("groups") };
  // The rows are those of a workbook's likeliest sheet.
  const table = request.get("rows.dataset") && !request.get("rows.array") ? data.upload : null;
  showPreview($("#preview"), table ?? {}, choice, (columns) => change((changed) => changed.set("rows.columns", columns)));
  $("#analyse").disabled = [data, ...shown].some(({ busy }) => busy);
}

function faultOf(control) {
  try {
    valueOf(control);
    return null;
  } catch (error) {
    return error.message;
  }
}

// What cannot be read goes into the request as it was typed, so that it is kept until it is mended.
const valueOrText = (control) => (faultOf(control) ? control.value : valueOf(control));

function refuse(message, place) {
  if (place) {
    place.closest("details")?.setAttribute("open", "");
    place.ariaInvalid = true;
    place.focus();
  }
  throw new Error(message);
}

// Throws what the user must do before the request is worth sending.
function check(request) {
  const title = ({ section }) => section.querySelector("h2").textContent;
  for (const box of [...boxes, data].filter(({ section }) => !section.hidden)) {
    const isUsed = box !== data || ["dataset", "slice", "grid"].includes(request.source);
    if (box.refusal && isUsed) refuse(`The files in the box “${title(box)}” were refused, as it says. Give it others.`);
    if (box.section.dataset.required && request.get(box.name) === undefined) refuse(`The box “${title(box)}” is empty. Give it a file first.`);
  }
  if (["dataset", "slice"].includes(request.source) && !request.get("rows.dataset")) refuse("The box “Data” is empty. Give it a file, or choose other points.");
  for (const control of [...controls, ...form.querySelectorAll(".matrix")].filter((each) => !each.closest("[hidden]"))) {
    const fault = faultOf(control) ?? (control.ariaRequired && !control.value.trim() && `It needs a value, ${control.placeholder}.`);
    if (fault) refuse(`${control.ariaLabel}: ${fault}`, control);
  }
}

// The browser keeps this with the page's entry in its history, so Back and a reload find the form as it was.
const remember = () => history.replaceState({ tenant: document.body.dataset.tenant, text: editor.value, aside: JSON.stringify(aside), isOpen: $("#more").open }, "");

form.addEventListener("input", ({ target }) => {
  const text = target.value;
  if (target === editor) {
    showProblem(null);
    $("#analyse").disabled = false;
    if (waiting.length) return current() && change(() => {});
    try {
      show(new Request(text));
    } catch {
      // It is still being typed.
    }
  } else if (target === kind) change((request) => rearrange(request, () => setKind(request, text)));
  else if (target === source) change((request) => rearrange(request, () => setSource(request, text)));
  else if (target.dataset.type) {
    const value = valueOrText(target);
    target.ariaInvalid = false;
    change((request) => request.set(target.name || target.closest(".drop").id, target.name === "points.values" ? value ?? [] : value), target);
  }
});
form.addEventListener("submit", async (event) => {
  event.preventDefault();
  remember();
  const request = current();
  if (!request) return void ($("#more").open = true);
  try {
    check(request);
    location.assign(`/analyses/${(await call("POST", "/v1/analyses", { body: editor.value })).id}`);
  } catch (error) {
    showProblem(error);
  }
});
// A link or a search leaves the page too.
addEventListener("beforeunload", remember);
addEventListener("pagehide", remember);
$("#example").addEventListener("click", () => {
  if (boxes[0].section.hidden || !pointsOf(new Request(`{"kind": "${kind.value}"}`))) change((request) => rearrange(request, () => setKind(request, kind.options[0].value)));
  for (const [drop, name] of [[boxes[0], "digits.onnx"], [data, "digits.npy"]]) {
    fetch(`/static/${name}`).then(async (answer) => drop.send([new File([await answer.blob()], name)])).catch(showProblem);
  }
});
// A file that misses its box would otherwise replace the page.
for (const name of ["dragover", "drop"]) {
  document.addEventListener(name, (event) => event.target.type === "file" || event.preventDefault());
}

const { earlier, earlierKind, against, pairedKind } = form.dataset;
if (history.state?.tenant === document.body.dataset.tenant) {
  [editor.value, aside, $("#more").open] = [history.state.text, JSON.parse(history.state.aside), history.state.isOpen];
  show(current());
} else {
  editor.value = earlier || '{"points": {"normal": {}}}';
  $("#more").open = Boolean(earlier) && !against;
  change((request) => {
    request.fields = { kind: earlierKind || kindOf(request), ...request.fields };
    aside.dataset = request.get("rows.dataset");
    if (!against) return;
    rearrange(request, () => setKind(request, pairedKind));
    request.set("baseline", against);
  });
}
