// What the pages' scripts share.
export const $ = (selector) => document.querySelector(selector);

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export function showProblem(error) {
  $("#problem").textContent = error?.message.replace(/^body: /, "") ?? "";
  $("#problem").hidden = !error;
}
