// Sends files, and follows their inspection. `Box` is what every place to drop files has.
import { call } from "./api.js";
import { element } from "./page.js";

export const isModelFile = ({ name }) => /\.(onnx|pt2?|pth|ts|zip)$/i.test(name);
export const titleOf = ({ files }) => (files.find(isModelFile) ?? files[0]).name;

export class Box {
  busy = false;
  // Why the last files were refused, until others are chosen.
  refusal = null;
  #current = new AbortController();

  // `onChange` hears whenever the box's state changes.
  constructor(section, collection, onChange) {
    Object.assign(this, { section, onChange, name: section.id, path: `/v1/${collection}s` });
    [this.list, this.bar, this.state] = ["select", "progress", ".state"].map((each) => section.querySelector(each));
    const input = section.querySelector("[type=file]");
    const sendChosen = () => {
      if (input.files.length) this.send([...input.files]);
      // Otherwise choosing a file again, after exporting it anew, would be no change.
      input.value = "";
    };
    input.addEventListener("change", sendChosen);
    // Files may have been chosen while this script was still loading.
    queueMicrotask(sendChosen);
    for (const name of ["dragenter", "dragleave", "drop"]) {
      input.addEventListener(name, () => input.parentNode.classList.toggle("over", name === "dragenter"));
    }
    this.list.addEventListener("change", () => this.take(this.list.value));
  }

  async uploaded(files, signal) {
    const body = new FormData();
    for (const file of files) body.append("file", file);
    this.say([["", `Uploading ${titleOf({ files })}…`]]);
    const onProgress = ({ loaded, total }) => (this.bar.value = loaded / total);
    return this.fetched((await call("POST", this.path, { body, onProgress, signal })).id, signal);
  }

  async fetched(id, signal) {
    this.say([["", "Inspecting…"]]);
    let upload;
    do upload = await call("GET", `${this.path}/${id}`, { wait: 25, signal });
    while (upload.status === "pending");
    if (upload.error) throw Object.assign(new Error(upload.error.detail), { code: upload.error.code });
    if (![...this.list.options].some(({ value }) => value === id)) {
      this.list.add(new Option(`${titleOf(upload)} (${id.slice(0, 8)})`, id), 1);
      this.list.options[0].text = this.section.dataset.list ? "Or take an earlier upload" : "None";
    }
    return upload;
  }

  // Runs `work`, in place of any that is still going on.
  async load(work) {
    this.#current.abort();
    const { signal } = (this.#current = new AbortController());
    this.#settle(true, null);
    try {
      await work(signal);
      if (!signal.aborted) this.#settle(false, null);
    } catch (error) {
      if (signal.aborted) return;
      this.say([["problem", error.message]]);
      this.#settle(false, error);
    }
  }

  say(lines) {
    this.bar.removeAttribute("value");
    this.state.replaceChildren(...lines.map(([className, textContent]) => element("p", { className, textContent })));
  }

  #settle(busy, refusal) {
    Object.assign(this, { busy, refusal });
    this.bar.hidden = !busy;
    this.onChange();
  }
}
