// The list of analyses, which keeps itself up to date.
import { call } from "./api.js";
import { $ } from "./page.js";

const ticked = () => [...document.querySelectorAll("#list :checked")].map(({ value }) => value);
const countTicks = () => ($("#compare").disabled = ticked().length !== 2);
let shown = $("#entries").innerHTML;

async function refresh() {
  const address = new URL(location);
  for (const name of ["like", "against"]) address.searchParams.delete(name);
  // While the service is away, the list stays as it is.
  const entries = (await call("GET", address, { type: "document" }).catch(() => null))?.querySelector("#entries");
  if (!entries || entries.innerHTML === shown) return;
  shown = entries.innerHTML;
  for (const box of entries.querySelectorAll("input")) box.checked = ticked().includes(box.value);
  $("#entries").replaceWith(entries);
  countTicks();
}

async function keepFresh() {
  await new Promise((resolve) => setTimeout(resolve, $("#entries :is(.queued, .running)") ? 2000 : 10000));
  if (!document.hidden) await refresh();
  keepFresh();
}

$("#list").addEventListener("change", countTicks);
addEventListener("pageshow", countTicks);
document.addEventListener("visibilitychange", () => document.hidden || refresh());
keepFresh();
countTicks();
