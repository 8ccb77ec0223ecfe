"""The web search tool. It asks public search engines through ddgs, which needs no key."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping

from trainready.core.reporter import redact
from trainready.studio.tool import IsCancelled, Outcome, Source, builtin, in_background, result_of

MAX_RESULTS = 5
MAX_QUERY_LENGTH, MAX_TITLE_LENGTH, MAX_EXCERPT_LENGTH = 500, 200, 500  # characters
WEB_ADDRESS = re.compile(r"https?://[^\s/]\S{0,1000}", re.IGNORECASE)

# ddgs gives the same error when no engine has a result, and when all of them refuse to answer.
NO_RESULTS_ERROR = "No results found."
NO_RESULTS = "The search gave no results. Either nothing matches, or the search engines refused to answer."


def search(query: str, is_cancelled: IsCancelled) -> Outcome:
    from ddgs import DDGS
    from ddgs.exceptions import DDGSException

    if len(query) > MAX_QUERY_LENGTH:
        return Outcome(False, f"The query has more than {MAX_QUERY_LENGTH} characters. Use a few keywords.")
    try:
        hits = result_of(in_background(lambda: DDGS().text(query, max_results=MAX_RESULTS)), is_cancelled)
    except DDGSException as error:
        if str(error) == NO_RESULTS_ERROR:
            return Outcome(False, NO_RESULTS)
        advice = "Check the connection, and HTTPS_PROXY if you are behind a proxy."
        return Outcome(False, f"The search failed. {advice}\n{redact(str(error))[:300]}")
    return outcome_of(hits)


def outcome_of(hits: Iterable[Mapping[str, str]]) -> Outcome:
    """Numbers the hits for the model, in the order in which the page lists their sources."""
    sources: list[Source] = []
    entries = []
    for hit in hits:
        url = hit["href"]
        if WEB_ADDRESS.fullmatch(url):  # it becomes a link
            title = hit["title"][:MAX_TITLE_LENGTH] or url
            sources.append(Source(title, url))
            entries.append(f"[{len(sources)}] {title}\n{url}\n{hit['body'][:MAX_EXCERPT_LENGTH]}")
    if not sources:
        return Outcome(False, NO_RESULTS)
    return Outcome(True, "\n\n".join(entries), tuple(sources))


TOOL = builtin("Searches the web, and returns the best pages with an excerpt of each.", "query", search)
