"""The report's figures as tables, in text and in HTML."""

import dataclasses
import html
from typing import Any

from keras_snapshot.analysis.tally import CONFIDENCE

TITLES = {
    "error": "Error",
    "log_loss": "Log loss",
    "brier": "Brier score",
    "calibration_error": "Calibration error",
    "squared_error": "Squared error",
    "absolute_error": "Absolute error",
}
PERCENTAGES = ("error", "calibration_error")


@dataclasses.dataclass(frozen=True)
class _Table:
    caption: str
    rows: list[list[str]]  # The first row and the first column are headings.


def as_text(figures: dict[str, Any]) -> str:
    blocks = []
    for table in _tables(figures):
        widths = [max(map(len, column)) for column in zip(*table.rows, strict=True)]
        lines = [
            "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])])
            for row in table.rows
        ]
        blocks.append("\n".join([table.caption, *lines]))
    return "\n\n".join(blocks)


def as_html(figures: dict[str, Any]) -> str:
    def cells(tag: str, texts: list[str]) -> str:
        return "".join(f"<{tag}>{html.escape(text)}</{tag}>" for text in texts)

    blocks = []
    for table in _tables(figures):
        head, *rows = table.rows
        body = "".join(f"<tr>{cells('th', row[:1])}{cells('td', row[1:])}</tr>" for row in rows)
        blocks.append(
            f"<table>{cells('caption', [table.caption])}<thead><tr>{cells('th', head)}</tr></thead>"
            f"<tbody>{body}</tbody></table>"
        )
    return "<div>" + "\n".join(blocks) + "</div>"


def _tables(figures: dict[str, Any]) -> list[_Table]:
    has_classes = "error" in figures["ensemble"]
    tables = [_scores(figures), _gains(figures)]
    if len(figures["members"]) > 1:
        compared, differing, style = (
            ("probabilities", "share of different classes", ".2%")
            if has_classes
            else ("residuals", "root mean squared difference", "#.4g")
        )
        tables += [
            _matrix(f"Correlation of the members' {compared}", figures["correlation"], ".3f"),
            _matrix(f"Disagreement: {differing}", figures["disagreement"], style),
        ]
    return tables


def _scores(figures: dict[str, Any]) -> _Table:
    named = [(f"Member {index}", row) for index, row in enumerate(figures["members"])]
    named += [(f"Last {size}", row) for size, row in enumerate(figures["last"][1:], 2)]
    named += [("Ensemble", figures["ensemble"])]
    rows = [["", *(TITLES[name] for name in figures["ensemble"])]]
    rows += [[title, *(_shown(row[name], _style(name)) for name in row)] for title, row in named]
    caption = f"Output '{figures['output']}' on {figures['samples']:,} samples"
    if len(set(figures["member_weights"])) > 1:
        caption += "; weights " + ", ".join(f"{share:.2g}" for share in figures["member_weights"])
    if figures["temperature"] != 1:
        caption += f"; temperature {figures['temperature']:.3g}"
    return _Table(caption, rows)


def _gains(figures: dict[str, Any]) -> _Table:
    rows = [["", "Best member", "Gain", f"{CONFIDENCE:.0%} interval"]]
    for name, gain in figures["gain"].items():
        value, low, high = (
            _shown(gain[key], "+" + _style(name)) for key in ("value", "low", "high")
        )
        rows.append([TITLES[name], str(gain["best_member"]), value, f"{low} to {high}"])
    return _Table("Gain of the ensemble over its best member", rows)


def _matrix(caption: str, matrix: list[list[float | None]], style: str) -> _Table:
    rows = [["Member", *map(str, range(len(matrix)))]]
    rows += [[str(i), *(_shown(value, style) for value in row)] for i, row in enumerate(matrix)]
    return _Table(caption, rows)


def _style(metric: str) -> str:
    if metric in ("log_loss", "brier"):
        return ".4f"
    return ".2%" if metric in PERCENTAGES else "#.4g"  # Real values may have any scale.


def _shown(value: float | None, style: str) -> str:
    return "n/a" if value is None else format(value, style).removesuffix(".")
