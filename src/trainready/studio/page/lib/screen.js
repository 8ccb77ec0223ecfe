// The life cycle of one open view: drawing, polling and actions.

import { render } from "./dom.js";

const RETRY_SECONDS = 3;
// No response, or a rejected token. Both can clear up when studio is restarted.
const isConnectionError = (error) => [0, 401].includes(error?.status);

/** Draws a view at most once per frame, and stops its polling when the view is closed. */
export class Screen {
  #closing = new AbortController();
  #frame = 0;
  #draw = () => [];
  #actions = [];
  #stampChecks = [];
  signal = this.#closing.signal;
  afterDraw = () => {};

  constructor(element) {
    this.element = element;
  }

  show(draw) {
    this.#draw = draw;
    this.drawNow();
  }

  /** Draws immediately. Use this after typing, so that a field is never reset to an older value. */
  drawNow = () => {
    cancelAnimationFrame(this.#frame);
    this.#frame = 0;
    if (this.signal.aborted) return;
    for (const check of this.#stampChecks) check();
    render(this.element, this.#draw());
    this.afterDraw();
  };

  /** Draws in the next frame. */
  redraw = () => {
    this.#frame ||= requestAnimationFrame(this.drawNow);
  };

  close() {
    this.#closing.abort();
  }

  /**
   * Loads a value, and returns a resource `{value, error, busy, refresh}` that is kept up to date.
   * `load` gets the previous value. `interval` gets the new one, and returns the seconds until the
   * next load, or null to wait for `refresh`. Polling pauses while the tab is hidden.
   */
  poll(load, interval = null) {
    const resource = { value: undefined, error: null, busy: true };
    let timer;
    let latestRequest = 0;

    function secondsUntilNextLoad() {
      if (isConnectionError(resource.error)) return RETRY_SECONDS;
      if (!interval) return null;
      if (resource.value === undefined) return resource.error ? RETRY_SECONDS : null;
      return interval(resource.value);
    }

    resource.refresh = async () => {
      const request = ++latestRequest;
      clearTimeout(timer);
      if (this.signal.aborted) return;
      resource.busy = true;
      let outcome;
      try {
        // Start `load` asynchronously, so that it may refer to the resource that `poll` returns.
        outcome = { value: await Promise.resolve(resource.value).then(load), error: null };
      } catch (error) {
        outcome = { error };
      }
      if (request !== latestRequest) return;
      if (isConnectionError(resource.error) && !outcome.error) this.#clearConnectionErrors();
      Object.assign(resource, outcome, { busy: false });
      this.redraw();

      const seconds = secondsUntilNextLoad();
      if (seconds != null) {
        timer = setTimeout(() => this.#whenVisible(resource.refresh), seconds * 1000);
      }
    };
    resource.refresh();
    return resource;
  }

  /**
   * Like `poll`, for a slow result that holds only as long as its inputs stay the same.
   * `currentStamp` returns a text that identifies them, or null while they are unknown. When it
   * changes, the result is discarded before the next draw, and loaded again.
   */
  derive(currentStamp, load, interval = null) {
    let stamp = null;
    const resource = this.poll((previous) => (stamp ? load(previous) : undefined), interval);
    resource.restart = () => {
      Object.assign(resource, { value: undefined, error: null });
      resource.refresh();
      this.redraw();
    };
    this.#stampChecks.push(() => {
      if (stamp === currentStamp()) return;
      stamp = currentStamp();
      resource.restart();
    });
    return resource;
  }

  /** Wraps what a button does as `{run, busy, error}`. While it is busy, `run` does nothing. */
  action(work) {
    const action = { busy: false, error: null };
    action.run = async (...args) => {
      if (action.busy) return;
      Object.assign(action, { busy: true, error: null });
      this.redraw();
      try {
        await work(...args);
      } catch (error) {
        action.error = error;
      }
      action.busy = false;
      this.redraw();
    };
    this.#actions.push(action);
    return action;
  }

  #clearConnectionErrors() {
    for (const action of this.#actions) {
      if (isConnectionError(action.error)) action.error = null;
    }
  }

  #whenVisible(callback) {
    if (document.hidden) {
      document.addEventListener("visibilitychange", callback, { once: true, signal: this.signal });
    } else {
      callback();
    }
  }
}

export const viewUrl = (view, query) => `#/${view}?${new URLSearchParams(query)}`;
