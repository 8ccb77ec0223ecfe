"""Prints the report of `eval`."""

from __future__ import annotations

import textwrap
from itertools import zip_longest
from pathlib import Path

from trainready.cli.render import output
from trainready.core.text import plural
from trainready.evaluation.verdict import verdict
from trainready_runtime.core.evaluation import AnswerPair, Difference, EvalReport, Overlap

_COLUMN = 38  # two of them fit in 80 characters
_ANSWER_LINES = 12
_SHOWN_OVERLAP = 10


def show_report(report: EvalReport) -> None:
    for sample in report["samples"]:
        _show_sample(sample)
    size = plural(report["rows"], "row")
    if report["tokens"]:
        size += f", with {plural(report['tokens'], 'scored token')}"
    output.table([("Tuned", report["tuned"]["name"]), ("Base", report["base"]["name"]), ("Data", size)])
    output.say()
    rows = [("", "base", "tuned", "difference", f"{report['confidence']:.0%} interval", "")]
    for name, change in report["difference"].items():
        values = f"{report['base'][name]:.4g}", f"{report['tuned'][name]:.4g}", f"{change['value']:+.4g}"
        rows.append((name, *values, _interval(change), verdict(name, change)))
    output.table(rows)
    if (improved := report["pairs_improved"]) is not None:
        output.say(f"\nIn {improved:.0%} of the pairs, the chosen answer has gained on the rejected one.")
    _show_overlap(report["overlap"])


def _interval(change: Difference) -> str:
    return "none" if change["low"] is None else f"{change['low']:+.4g} to {change['high']:+.4g}"


def _show_sample(sample: AnswerPair) -> None:
    output.say_styled(sample["where"], "label", f": {_one_line(sample['prompt'])}")
    if sample["images"]:
        output.say(f"images: {_one_line(', '.join(sample['images']))}")
    if sample["expected"] is not None:
        output.say(f"expected: {_one_line(sample['expected'])}")
    output.say_styled(f"  {'base':<{_COLUMN}} | tuned", "label")
    for base, tuned in zip_longest(_lines(sample["base"]), _lines(sample["tuned"]), fillvalue=""):
        output.say(f"  {base:<{_COLUMN}} | {tuned}".rstrip())
    output.say()


def _one_line(text: str) -> str:
    line = " ".join(text.split())
    return line if len(line) <= 200 else f"{line[:200]}..."


def _lines(answer: str) -> list[str]:
    paragraphs = output.plain(answer).splitlines()
    lines = [line for paragraph in paragraphs for line in textwrap.wrap(paragraph, _COLUMN)]
    return lines if len(lines) <= _ANSWER_LINES else [*lines[:_ANSWER_LINES], "..."]


def _show_overlap(overlap: list[Overlap]) -> None:
    if not overlap:
        return
    overlap = list({each["where"]: each for each in overlap}.values())  # a row may be in several stages
    output.say(f"\nThe training data also had {len(overlap):,} of these rows, so the gain may be overstated:")
    for each in overlap[:_SHOWN_OVERLAP]:
        relation = "is" if each["same"] == "row" else "has the prompt of"
        output.say(f"  {each['where']} {relation} {each['trained_as']} ({Path(each['stage']).name})")
    if len(overlap) > _SHOWN_OVERLAP:
        output.say(f"  and {len(overlap) - _SHOWN_OVERLAP:,} more, which `--json` lists")
