"""The report's figures as a finding, and the one thing to try next."""

import math
from typing import Any

from keras_snapshot.analysis.formatting import shown, title

_ROUNDING = 1e-6  # Of a score.
_MISCALIBRATED = 0.02
_TOO_NOISY = 0.05  # Of the loss: a margin that would hide the usual gain.

_OUTCOMES = {
    frozenset(): "is within noise of",
    frozenset({1}): "is better than",
    frozenset({-1}): "is worse than",
    frozenset({1, -1}): "is better in one score and worse in the other than",
}

Figures = dict[str, Any]


def verdict(figures: Figures, run: dict[str, Any] | None) -> str:
    """Two sentences. `run` is the ensemble's record of its run."""
    names = _deciding_scores(figures)
    if has_model := "model" in figures:
        rival, row, gains = figures["model_name"], figures["model"], figures["gain_over_model"]
        pairs = {name: (row[name], gains[name]) for name in names}
    else:
        pairs = {name: _against_best_member(figures, name) for name in names}
        bests = {figures["gain"][name]["best_member"] for name in names}
        rival = "its best member" if figures["members"][1:] else "its one member"
        rival += f", {figures['member_names'][bests.pop()]}" if len(bests) == 1 else ""
        rival += ", uncalibrated" if figures["temperature"] != 1 else ""
    signs = {name: _sign(*pair) for name, pair in pairs.items()}
    outcome = _OUTCOMES[frozenset(signs.values()) - {0}]
    details = ", and ".join(
        _detail(name, figures["ensemble"][name], pairs[name][0], signs[name]) for name in names
    )
    recorded = "" if has_model else _as_recorded(run)
    if behind := [name for name in names if _sign(*_against_best_member(figures, name)) < 0]:
        step = _drop_members(figures, behind[0], is_one_run=run is not None)
    elif -1 in signs.values():
        step = "Keep your model, or add it to the members and run `select_members` on other data."
    elif recorded:
        step = "To compare it with your model on this data, pass that as `model=`."
    else:
        step = _further_step(figures, *pairs[names[0]], run)
    return f"The ensemble {outcome} {rival}: {details}{recorded}. {step}"


def _deciding_scores(figures: Figures) -> list[str]:
    """The loss comes first."""
    if "loss" in figures["gain"]:
        return ["loss"]
    has_classes = "error" in figures["gain"]
    return ["log_loss", "error"] if has_classes else ["squared_error", "absolute_error"]


def _against_best_member(figures: Figures, name: str) -> tuple[float, Figures]:
    gain = figures["gain"][name]
    return figures["members"][gain["best_member"]][name], gain


def _sign(score: float, gain: Figures) -> int:
    """1 if the ensemble is better than `score` beyond noise, -1 if it is worse, and else 0."""
    if gain["low"] is None:
        return 0
    return int(gain["low"] > _ROUNDING * abs(score)) - int(gain["high"] < -_ROUNDING * abs(score))


def _detail(name: str, ours: float, theirs: float, sign: int) -> str:
    if not sign:
        change = "is within noise"
    elif name == "error":
        change = f"is {100 * abs(ours - theirs):.2f} points {_side(ours, theirs)}"
    else:
        change = f"is {_change(ours, theirs)}"
    return f"{title(name).lower()} {change} ({shown(ours, name)} against {shown(theirs, name)})"


def _change(ours: float, theirs: float) -> str:
    amount = (
        f"{abs(ours / theirs - 1):.1%}" if min(ours, theirs) > 0 else f"{abs(ours - theirs):.3g}"
    )
    return f"{amount} {_side(ours, theirs)}"


def _side(ours: float, theirs: float) -> str:
    return "lower" if ours < theirs else "higher"


def _as_recorded(run: dict[str, Any] | None) -> str:
    """What `EnsembleCheckpoint` found, for a run that does not hold the user's model."""
    found = (run or {}).get("selection") or {}
    ours, theirs = found.get("score"), found.get("model_score")
    if ours is None or theirs is None:
        return ""
    return (
        f"; the run recorded a val_{found['monitor']} of {ours:#.4g} for its ensemble, and "
        f"{theirs:#.4g} for your model"
    )


def _further_step(figures: Figures, score: float, gain: Figures, run: dict[str, Any] | None) -> str:
    """The advice where nothing beats the ensemble. Its loss has this `gain` over `score`."""
    has_classes = "reliability" in figures
    if has_classes and figures["temperature"] == 1 and _is_miscalibrated(figures):
        off = figures["ensemble"]["calibration_error"]
        return f"Its confidence is off by {off:.1%}, so try `calibrate` on validation data."
    is_noisy = gain["low"] is None or gain["high"] - gain["value"] > _TOO_NOISY * abs(score)
    if is_noisy and not _sign(score, gain):
        return f"Judge on more data: {figures['samples']:,} samples cannot show a usual gain."
    is_one = sum(share > 0 for share in figures["member_weights"]) == 1
    signs = (_sign(*_against_best_member(figures, name)) for name in _deciding_scores(figures))
    if is_one or not any(signs):
        if (run or {}).get("has_restarts"):
            return "To gain more, give the run more epochs, and so more rounds."
        return 'To gain more, try an ensemble of `EnsembleCheckpoint` with `restart="all"`.'
    return f"To serve it for less, try `{'build_cascade' if has_classes else 'distill'}`."


def _drop_members(figures: Figures, name: str, is_one_run: bool) -> str:
    """The advice where one member alone has a better score `name`."""
    score, gain = _against_best_member(figures, name)
    margin, newest = figures["last_margins"][name][0], figures["last"][0][name]
    cause = ", as later members overfit" if is_one_run and newest - score > margin else ""
    metric = f' with metric="{name}"' if name != _deciding_scores(figures)[0] else ""
    return (
        f"{figures['member_names'][gain['best_member']]} alone has a lower {title(name).lower()} "
        f"({shown(score, name)}){cause}, so try `select_members`{metric} on validation data."
    )


def _is_miscalibrated(figures: Figures) -> bool:
    """Beyond twice the error that a calibrated model would show on so few samples."""
    curve = figures["reliability"]["ensemble"]
    bins = zip(curve["share"], curve["confidence"], curve["samples"], strict=True)
    by_chance = sum(share * math.sqrt(abs(2 * p * (1 - p)) / (math.pi * n)) for share, p, n in bins)
    return bool(figures["ensemble"]["calibration_error"] > max(_MISCALIBRATED, 2 * by_chance))
