// Follows an unfinished analysis, and cancels or deletes one.
import { call } from "./api.js";
import { $, showProblem } from "./page.js";

const { id, unit } = $("#analysis").dataset;
const path = `/v1/analyses/${id}`;

function timeLeft(seconds = 0) {
  const [size, unit] = seconds < 100 ? [1, "s"] : seconds < 6000 ? [60, "min"] : [3600, "h"];
  return seconds < 5 ? "" : `, about ${Math.round(seconds / size).toLocaleString()} ${unit} left`;
}

function follow() {
  const events = new EventSource(`${path}/events`);
  events.addEventListener("progress", (event) => {
    const { status, progress: { done, total, seconds_left: left } } = JSON.parse(event.data);
    // A final status comes with the page that has its result, and not a moment before that replaces this one.
    if (!["queued", "running"].includes(status)) return;
    $("#status").textContent = status;
    $("#status").className = `tag ${status}`;
    if (done) $("#progress").value = done / total;
    const running = total ? `${done.toLocaleString()} of ${total.toLocaleString()} ${unit} done${timeLeft(left)}.` : "Loading the model.";
    $("#count").textContent = status === "queued" ? "Waiting for a worker." : running;
  });
  events.addEventListener("done", () => {
    events.close();
    location.reload();
  });
  events.addEventListener("error", () => {
    $("#count").textContent = "Lost the service. Trying again.";
    // The browser connects again by itself, unless it was refused. Then the page shows why.
    if (events.readyState === EventSource.CLOSED) setTimeout(() => location.reload(), 3000);
  });
}

if ($("#progress")) follow();
$("#cancel")?.addEventListener("click", () => call("POST", `${path}/cancel`).catch(showProblem));
$("#delete")?.addEventListener("click", () => {
  if (confirm("Delete this analysis and its files? Its model and data are kept.")) {
    call("DELETE", path).then(() => location.assign("/"), showProblem);
  }
});
