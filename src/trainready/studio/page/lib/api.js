// Requests to the server, with the token. Every failure is thrown as a Problem.

import { recall, remember } from "./storage.js";

export class Problem extends Error {
  constructor({ message, details = "", hint = "" }, status = 0) {
    super(message);
    Object.assign(this, { details, hint, status });
  }
}

const unreachable = () =>
  new Problem({
    message: "studio's server does not answer",
    hint: "runs go on without it; start `trainready studio` again",
  });

/** Out of the address, where history and bookmarks would keep it. */
export function takeToken() {
  const token = new URLSearchParams(location.search).get("token");
  if (token === null) return;
  remember("token", encodeURIComponent(token));
  history.replaceState(null, "", location.pathname + location.hash);
}

const authorization = () => `Bearer ${recall("token") ?? ""}`;

function answer(status, body) {
  let value;
  try {
    value = JSON.parse(body);
  } catch {
    throw new Problem(
      { message: `the server answered ${status}`, hint: "see the terminal in which studio runs" },
      status,
    );
  }
  if (status >= 400) throw new Problem(value.error, status);
  return value;
}

async function request(path, options) {
  let response, body;
  try {
    response = await fetch(`api/${path}`, {
      ...options,
      headers: { Authorization: authorization() },
    });
    body = await response.text();
  } catch {
    throw unreachable();
  }
  return answer(response.status, body);
}

export const get = (path, query = {}, signal = null) =>
  request(`${path}?${new URLSearchParams(query)}`, { signal });

export const post = (path, body = {}) =>
  request(path, { method: "POST", body: JSON.stringify(body) });

/** fetch tells nothing of an upload's progress. */
export async function upload(file, onProgress) {
  const sending = new XMLHttpRequest();
  sending.open("POST", `api/upload?${new URLSearchParams({ name: file.name })}`);
  sending.setRequestHeader("Authorization", authorization());
  sending.upload.onprogress = (event) => onProgress(event.loaded / (event.total || 1));
  await new Promise((resolve) => {
    sending.onloadend = resolve;
    sending.send(file);
  });
  if (sending.status) return answer(sending.status, sending.responseText);
  throw new Problem({
    message: `${file.name} could not be sent`,
    hint: "give one file, not a folder, and see that studio still runs",
  });
}
