// The request that the form builds. Its text in the editor is the only copy, so nothing typed there is ever lost.

// A seed may have more digits than a JavaScript number holds.
const keepSeed = (name, value, token) => (name === "seed" && token?.source ? JSON.rawJSON(token.source) : value);
const isObject = (value) => typeof value === "object" && value !== null && !Array.isArray(value);

export class Request {
  // Throws if the text is no JSON object.
  constructor(text) {
    this.fields = JSON.parse(text, keepSeed);
    if (!isObject(this.fields)) throw new Error("it must be an object in curly brackets");
  }

  get text() {
    return JSON.stringify(this.fields, null, 2);
  }

  get source() {
    return ["slice", "grid", "normal", "values", "dataset"].find((name) => isObject(this.fields.points) && name in this.fields.points) ?? "";
  }

  // A name is a dotted path. `rows.` stands for the place where this source of points keeps the choice of rows.
  #steps(name) {
    return name.replace(/^rows\./, ["slice", "grid"].includes(this.source) ? `points.${this.source}.` : "points.").split(".");
  }

  get(name) {
    return this.#steps(name).reduce((place, step) => place?.[step], this.fields) ?? undefined;
  }

  // `undefined` takes the field out.
  set(name, value) {
    const steps = this.#steps(name);
    if (value === undefined && this.get(name) === undefined) return;
    const place = steps.slice(0, -1).reduce((outer, step) => (isObject(outer[step]) ? outer[step] : (outer[step] = {})), this.fields);
    if (value === undefined) delete place[steps.at(-1)];
    else place[steps.at(-1)] = value;
    if (steps.length === 2 && steps[0] !== "points" && !Object.keys(place).length) delete this.fields[steps[0]];
  }
}
