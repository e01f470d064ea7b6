// Calls the service. Every failure becomes an Error whose message says what to do.

// XMLHttpRequest, because fetch cannot report how much of a body it has sent.
export function call(method, path, { body, wait, onProgress, signal, type = "json" } = {}) {
  return new Promise((resolve, reject) => {
    signal?.throwIfAborted();
    const request = new XMLHttpRequest();
    request.open(method, path);
    request.responseType = type;
    // The service refuses the call if the browser has signed in as another tenant since.
    request.setRequestHeader("Stretchmap-Tenant", document.body.dataset.tenant);
    if (typeof body === "string") request.setRequestHeader("Content-Type", "application/json");
    if (wait) request.setRequestHeader("Prefer", `wait=${wait}`);
    if (onProgress) request.upload.onprogress = onProgress;
    request.onload = () => {
      if (request.status < 300) resolve(request.response);
      else if (request.status === 401) reject(new Error("You are signed out. Reload the page to sign in."));
      else reject(new Error(request.response?.detail ?? `The service answered ${request.status}. Try again.`));
    };
    request.onerror = () => reject(new Error("The service did not answer, or a file could not be read. Try again."));
    request.onabort = () => reject(signal.reason);
    signal?.addEventListener("abort", () => request.abort());
    request.send(body);
  });
}
