"""The report's figures as text and as HTML."""

import dataclasses
import html
from typing import Any

from keras_snapshot.analysis.intervals import CONFIDENCE

PERCENTAGES = ("error", "calibration_error")

_TITLES = {
    "error": "Error",
    "log_loss": "Log loss",
    "brier": "Brier score",
    "calibration_error": "Calibration error",
    "squared_error": "Squared error",
    "absolute_error": "Absolute error",
    "loss": "Loss",
}


def title(score: str) -> str:
    """A user's metric keeps its name."""
    return _TITLES.get(score, score)


def shown(value: float | None, score: str, sign: str = "") -> str:
    style = ".2%" if score in PERCENTAGES else "#.4g"  # Real values may have any scale.
    return _formatted(value, sign + (".4f" if score in ("log_loss", "brier") else style))


def short_names(names: list[str]) -> list[str]:
    """For columns, where the rows have the whole names."""
    return [name.removeprefix("snapshot-").removeprefix("Member ") for name in names]


def compared(figures: dict[str, Any]) -> str:
    """What the members' correlation is of."""
    if "reliability" in figures:
        return "probabilities"
    return "residuals" if "squared_error" in figures["gain"] else "outputs"


def printable(text: str) -> str:
    """A character that a terminal would act on is shown as a space."""
    return "".join(c if c.isprintable() else " " for c in text)


@dataclasses.dataclass(frozen=True)
class _Table:
    caption: str
    rows: list[list[str]]  # The first row and the first column are headings.


def format_table(rows: list[list[str]]) -> str:
    """Aligned columns."""
    rows = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows
    )


def as_text(figures: dict[str, Any]) -> str:
    tables = (f"{one.caption}\n{format_table(one.rows)}" for one in _tables(figures))
    return "\n\n".join([printable(figures["verdict"]), *tables])


def as_html(figures: dict[str, Any]) -> str:
    def cells(tag: str, texts: list[str]) -> str:
        return "".join(f"<{tag}>{html.escape(text)}</{tag}>" for text in texts)

    blocks = [cells("p", [figures["verdict"]])]
    for table in _tables(figures):
        head, *rows = table.rows
        body = "".join(f"<tr>{cells('th', row[:1])}{cells('td', row[1:])}</tr>" for row in rows)
        blocks.append(
            f"<table>{cells('caption', [table.caption])}<thead><tr>{cells('th', head)}</tr></thead>"
            f"<tbody>{body}</tbody></table>"
        )
    return "<div>" + "\n".join(blocks) + "</div>"


def _tables(figures: dict[str, Any]) -> list[_Table]:
    tables = [_scores(figures)]
    if "model" in figures:
        tables.append(_gains(figures, "gain_over_model", figures["model_name"]))
    tables.append(_gains(figures, "gain", "its best member"))
    if len(figures["members"]) > 1:
        differing, style = (
            ("share of different classes", ".2%")
            if "reliability" in figures
            else ("root mean squared difference", "#.4g")
        )
        tables += [
            _matrix(
                f"Correlation of the members' {compared(figures)}", figures, "correlation", ".3f"
            ),
            _matrix(f"Disagreement: {differing}", figures, "disagreement", style),
        ]
    return tables


def _scores(figures: dict[str, Any]) -> _Table:
    named = list(zip(figures["member_names"], figures["members"], strict=True))
    named += [(f"Last {size}", row) for size, row in enumerate(figures["last"][1:], 2)]
    if figures.get("model_name") == "your model":  # Otherwise it is one of the members.
        named += [("Your model", figures["model"])]
    named += [("Ensemble", figures["ensemble"])]
    rows = [["", *map(title, figures["ensemble"])]]
    rows += [[own, *(shown(row[name], name) for name in row)] for own, row in named]
    caption = f"Output '{figures['output']}' on {figures['samples']:,} samples"
    if len(set(figures["member_weights"])) > 1:
        caption += "; weights " + ", ".join(f"{share:.2g}" for share in figures["member_weights"])
    if figures["temperature"] != 1:
        caption += f"; temperature {figures['temperature']:.3g}"
    return _Table(caption, rows)


def _gains(figures: dict[str, Any], key: str, rival: str) -> _Table:
    rows = [["", *["Best member"] * (key == "gain"), "Gain", f"{CONFIDENCE:.0%} interval"]]
    for name, gain in figures[key].items():
        value, low, high = (shown(gain[part], name, "+") for part in ("value", "low", "high"))
        best = [figures["member_names"][gain["best_member"]]] if key == "gain" else []
        rows.append([title(name), *best, value, f"{low} to {high}"])
    return _Table(f"Gain of the ensemble over {rival}", rows)


def _matrix(caption: str, figures: dict[str, Any], key: str, style: str) -> _Table:
    names = figures["member_names"]
    rows = [
        [name, *(_formatted(v, style) for v in row)]
        for name, row in zip(names, figures[key], strict=True)
    ]
    return _Table(caption, [["", *short_names(names)], *rows])


def _formatted(value: float | None, style: str) -> str:
    return "n/a" if value is None else format(value, style).removesuffix(".")
