// One open view: it draws at most once a frame, and its polling ends when it is left.

import { render } from "./dom.js";

const RETRY_SECONDS = 3;

export class Screen {
  #closing = new AbortController();
  #frame = 0;
  #draw = () => [];
  signal = this.#closing.signal;
  afterDraw = () => {};

  constructor(element) {
    this.element = element;
  }

  show(draw) {
    this.#draw = draw;
    this.drawNow();
  }

  /** For what is typed: a field must never be set back to an older value. */
  drawNow = () => {
    cancelAnimationFrame(this.#frame);
    this.#frame = 0;
    if (this.signal.aborted) return;
    render(this.element, this.#draw());
    this.afterDraw();
  };

  redraw = () => {
    this.#frame ||= requestAnimationFrame(this.drawNow);
  };

  close() {
    this.#closing.abort();
  }

  /**
   * Keeps `{value, error, busy, again}` up to date. `pause` gives the seconds until it asks again, from the
   * last value; with none, it asks again only when told. A hidden tab asks nothing.
   */
  watch(ask, pause = () => null) {
    const state = { value: undefined, error: null, busy: true };
    let timer;
    let newest = 0;
    state.again = async () => {
      const turn = ++newest;
      clearTimeout(timer);
      if (this.signal.aborted) return;
      state.busy = true;
      const outcome = await Promise.resolve(state.value)
        .then(ask)
        .then(
          (value) => ({ value, error: null }),
          (error) => ({ error }),
        );
      if (turn !== newest) return;
      Object.assign(state, outcome, { busy: false });
      this.redraw();
      const mayPass = state.error && [0, 401].includes(state.error.status);
      const seconds = mayPass
        ? RETRY_SECONDS
        : state.value === undefined
          ? null
          : pause(state.value);
      if (seconds != null) timer = setTimeout(() => this.#whenVisible(state.again), seconds * 1000);
    };
    state.again();
    return state;
  }

  /** What a button does: `{run, busy, error}`. A second press while it is busy does nothing. */
  action(work) {
    const state = { busy: false, error: null };
    state.run = async (...values) => {
      if (state.busy) return;
      Object.assign(state, { busy: true, error: null });
      this.redraw();
      try {
        await work(...values);
      } catch (error) {
        state.error = error;
      }
      state.busy = false;
      this.redraw();
    };
    return state;
  }

  #whenVisible(then) {
    if (document.hidden)
      document.addEventListener("visibilitychange", then, { once: true, signal: this.signal });
    else then();
  }
}

export const address = (view, query) => `#/${view}?${new URLSearchParams(query)}`;
