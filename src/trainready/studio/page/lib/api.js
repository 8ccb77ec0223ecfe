// Authenticated requests to studio's server. Every failure is thrown as a StudioError.

import { loadSetting, saveSetting } from "./storage.js";

/** An error to show to the user. `status` is the HTTP status, or 0 if there was no response. */
export class StudioError extends Error {
  constructor({ message, details = "", hint = "" }, status = 0) {
    super(message);
    Object.assign(this, { details, hint, status });
  }
}

/**
 * Moves the token from the URL into storage, to keep it out of the history and of bookmarks.
 * A token that the server rejects is dropped, because all tabs share the stored one.
 */
export async function takeTokenFromUrl() {
  const given = new URLSearchParams(location.search).get("token");
  if (given === null) return;
  const token = encodeURIComponent(given);
  const isRejected = await request("about", {}, token).then(
    () => false,
    (error) => error.status === 401,
  );
  if (!isRejected) saveSetting("token", token);
  history.replaceState(null, "", location.pathname + location.hash);
}

const authorization = (token = loadSetting("token")) => `Bearer ${token ?? ""}`;

function parseResponse(status, body) {
  let value;
  try {
    value = JSON.parse(body);
  } catch {
    const hint = "see the terminal in which studio runs";
    throw new StudioError({ message: `the server answered ${status}`, hint }, status);
  }
  if (status >= 400) throw new StudioError(value.error, status);
  return value;
}

async function request(path, options, token = undefined) {
  const headers = { Authorization: authorization(token) };
  let response, body;
  try {
    response = await fetch(`api/${path}`, { ...options, headers });
    body = await response.text();
  } catch {
    throw new StudioError({
      message: "studio's server does not answer",
      hint: "runs continue without it; start `trainready studio` again",
    });
  }
  return parseResponse(response.status, body);
}

export const get = (path, query = {}, signal = null) =>
  request(`${path}?${new URLSearchParams(query)}`, { signal });

export const post = (path, body = {}) =>
  request(path, { method: "POST", body: JSON.stringify(body) });

/** Has the browser save a file. The server gives it a short-lived URL that holds no token. */
export async function download(path, body) {
  const { url } = await post(path, body);
  Object.assign(document.createElement("a"), { href: url, download: "" }).click();
}

/** Uploads a file. Uses XMLHttpRequest, because fetch does not report an upload's progress. */
export async function upload(file, onProgress, query = {}) {
  const xhr = new XMLHttpRequest();
  xhr.open("POST", `api/upload?${new URLSearchParams({ name: file.name, ...query })}`);
  xhr.setRequestHeader("Authorization", authorization());
  xhr.upload.onprogress = (event) => onProgress(event.loaded / (event.total || 1));
  await new Promise((resolve) => {
    xhr.onloadend = resolve;
    xhr.send(file);
  });
  if (xhr.status) return parseResponse(xhr.status, xhr.responseText);
  throw new StudioError({
    message: `${file.name} could not be uploaded`,
    hint: "choose a file rather than a folder, and check that studio is still running",
  });
}
