"""Prints what `chat`, `serve` and `start` have to say about a running server."""

from __future__ import annotations

from trainready.cli.render import output
from trainready.core.reporter import Reporter
from trainready.serve.hosting import Endpoint


def show_endpoint(endpoint: Endpoint, key: str) -> None:
    rows = {
        "Model": f"{endpoint.model}, on {endpoint.device}, {endpoint.context:,} tokens of context",
        "Takes": "text and pictures" if endpoint.images else "text only",
        "OpenAI": f"{endpoint.url}/v1",
        "Anthropic": endpoint.url,
        "API key": key,
        "Log": endpoint.log,
    }
    output.table(rows.items())


def warn_if_context_reduced(requested: int | None, endpoint: Endpoint, reporter: Reporter) -> None:
    """Warns if llama-server capped the context at the model's training length, which it only logs."""
    if requested and endpoint.context < requested:
        reporter.warn(f"{endpoint.model} takes {endpoint.context:,} tokens of context, not {requested:,}")
