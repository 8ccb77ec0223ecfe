// Scrolls the transcript. It follows an answer as that grows, unless the user has scrolled up.

const FOLLOW_MARGIN_PIXELS = 60;

export function transcriptScrolling(screen, firstTurn) {
  let isFollowing = firstTurn === null;
  let followed = null; // what was on the page when it last scrolled to the end
  let anchor = null;

  const element = () => screen.element.querySelector(".transcript");
  const topOf = (turn) =>
    element().querySelector(`[data-turn="${turn}"]`)?.getBoundingClientRect().top;

  return {
    focus: () => element()?.focus({ preventScroll: true }),

    onscroll({ target }) {
      const distanceToEnd = target.scrollHeight - target.scrollTop - target.clientHeight;
      isFollowing = distanceToEnd < FOLLOW_MARGIN_PIXELS;
    },

    follow() {
      isFollowing = true;
      followed = null;
    },

    /** Keeps a turn at its place on the screen while `change` adds or replaces the turns around it. */
    async holding(turn, change) {
      isFollowing = false;
      anchor = { turn, top: topOf(turn) };
      try {
        await change();
        screen.drawNow();
      } finally {
        anchor = null;
      }
    },

    afterDraw(conversation) {
      const transcript = element();
      if (!transcript || !conversation) return;
      const state = `${conversation.revision} ${conversation.version} ${transcript.clientHeight}`;
      if (anchor) transcript.scrollBy(0, (topOf(anchor.turn) ?? anchor.top) - anchor.top);
      else if (isFollowing && state !== followed) transcript.scrollTo(0, transcript.scrollHeight);
      followed = state;
    },
  };
}
