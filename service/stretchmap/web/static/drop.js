// The places to drop one upload, or a list of models. Each tells `onChosen` what the user chose, and `show`s what the
// request holds.
import { element } from "./page.js";
import { Box, isModelFile, titleOf } from "./uploads.js";

const isId = (text) => /^[0-9a-f]{64}$/.test(text);
const shape = (sizes) => (sizes ? `[${sizes.map((size) => size ?? "n").join(", ")}]` : "of any shape");
export const described = ({ name, shape: sizes }) => `${name} ${shape(sizes)}`;
const listed = (ports) => ports.slice(0, 4).map(described).join(", ");

function describe({ format, inputs, outputs, count, arrays, columns }) {
  if (inputs) return `${format}: ${listed(inputs)} → ${listed(outputs)}`;
  return `${format}: ${count.toLocaleString()} rows, ${columns.length ? `${columns.length} columns` : listed(arrays)}`;
}

// What a model's folder holds that no analysis reads: hidden files, notes, and weights without a graph.
const UNUSED = /(^|\/)\.|\.(md|safetensors|h5|msgpack|ot|tflite|gguf)$|(^|\/)(pytorch_model|openvino|coreml)/;
// What belongs to a model without being one: its external data, and its companions.
const isPart = ({ name }) => /[._](data|bin|json)$/i.test(name);

// The files under their names in the folder. Beside the plain ONNX file, its variants are left out.
function modelFiles(chosen) {
  const files = chosen.map((file) => new File([file], file.webkitRelativePath.replace(/^[^/]*\//, "")));
  const hasPlain = files.some(({ name }) => /^(onnx\/)?model\.onnx$/.test(name));
  const isVariant = (name) => hasPlain && /\.onnx/.test(name) && !/(^|\/)model\.onnx/.test(name);
  return files.filter(({ name }) => !UNUSED.test(name) && !isVariant(name));
}

export class Drop extends Box {
  upload = null;
  #id;
  #files = [];

  constructor(section, collection, onChange, onChosen) {
    super(section, collection, onChange);
    Object.assign(this, { onChosen, joins: collection === "model" });
    section.querySelector("[webkitdirectory]")?.addEventListener("change", ({ target }) => {
      const files = modelFiles([...target.files]);
      this.#files = [];
      if (files.some(isModelFile)) this.send(files);
      else this.#choose(() => Promise.reject(new Error("The folder holds no ONNX, TorchScript or .pt2 file. The command line exports transformers weights: stretchmap audit FOLDER DATA.")));
      target.value = "";
    });
  }

  // A model and its parts may be dropped one after the other, in either order.
  send(files) {
    const lacksWeights = this.refusal?.code === "missing_external_data" && !files.some(isModelFile);
    const joins = this.joins && (lacksWeights || files.every(isPart) || this.#files.every(isPart));
    const earlier = joins ? this.#files.filter(({ name }) => !files.some((file) => file.name === name)) : [];
    this.#files = [...earlier, ...files];
    return this.#choose((signal) => this.uploaded(this.#files, signal));
  }

  take(id) {
    this.#files = [];
    return this.#choose((signal) => (id ? this.fetched(id, signal) : null));
  }

  show(value) {
    const id = value?.model ?? value;
    if (id === this.#id || (this.busy && !id)) return;
    [this.#id, this.#files] = [id, []];
    this.#hold(null);
    this.load(async (signal) => this.#hold(isId(id) ? await this.fetched(id, signal) : null));
  }

  #choose(find) {
    this.#hold(null);
    return this.load(async (signal) => {
      let upload;
      try {
        upload = await find(signal);
      } finally {
        // What was chosen before must not be analysed in place of files that were refused.
        if (!signal.aborted) {
          this.#hold(upload ?? null);
          this.onChosen((this.#id = upload?.id), upload === undefined);
        }
      }
    });
  }

  #hold(upload) {
    this.upload = upload;
    this.list.value = upload?.id ?? "";
    this.say(upload ? [["", describe(upload)], ...upload.warnings.map(({ message }) => ["warning", message])] : []);
  }
}

export class ListDrop extends Box {
  #values = [];
  #uploads = new Map();

  constructor(section, onChange, onChosen) {
    super(section, "model", onChange);
    this.onChosen = onChosen;
    this.entry = section.dataset.orValues ? (model) => ({ model }) : (id) => id;
  }

  get upload() {
    return this.#uploads.get(this.#values[0]?.model ?? this.#values[0]);
  }

  // Each model goes with the files whose names start with its own, as external data does.
  send(files) {
    const isPartOf = (model, file) => file !== model && file.name.startsWith(model.name);
    const models = files.filter((file) => !files.some((model) => isPartOf(model, file)));
    models.sort((a, b) => a.name.localeCompare(b.name, "en", { numeric: true }));
    return this.load(async (signal) => {
      for (const model of models) {
        const sent = this.uploaded([model, ...files.filter((file) => isPartOf(model, file))], signal);
        this.#add(await sent.catch((error) => Promise.reject(new Error(`${model.name}: ${error.message}`))));
      }
    });
  }

  take(id) {
    this.list.value = "";
    return this.load(async (signal) => this.#add(await this.fetched(id, signal)));
  }

  show(values) {
    this.#values = Array.isArray(values) ? values : [];
    const unknown = this.#values.map((value) => value?.model ?? value).filter((id) => isId(id) && !this.#uploads.has(id));
    for (const id of unknown) this.#uploads.set(id, null);
    if (unknown.length) {
      this.load(async (signal) => {
        for (const id of unknown) this.#uploads.set(id, await this.fetched(id, signal));
        this.say([]);
      });
    }
    this.section.querySelector("ol").replaceChildren(...this.#values.map((value, at) => this.#row(value, at)));
  }

  #add(upload) {
    this.#uploads.set(upload.id, upload);
    this.say([]);
    this.onChosen([...this.#values, this.entry(upload.id)]);
  }

  #row(value, at) {
    const upload = this.#uploads.get(value?.model ?? value);
    const name = upload ? titleOf(upload) : JSON.stringify(value).slice(0, 40);
    const button = (textContent, values) => {
      const onclick = () => this.load(async () => (this.say([]), this.onChosen(values.length ? values : undefined)));
      return element("button", { type: "button", className: "link", textContent, ariaLabel: `${textContent} ${name}`, onclick });
    };
    const others = this.#values.toSpliced(at, 1);
    return element("li", {}, name, at ? button("move up", others.toSpliced(at - 1, 0, value)) : "", button("remove", others));
  }
}
