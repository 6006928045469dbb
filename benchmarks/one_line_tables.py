"""The tables and the figure of `benchmarks.one_line`, from its rows."""

from statistics import fmean

SCRIPTS = {
    "constant": "Constant rate",
    "plateau": "`ReduceLROnPlateau` with `EarlyStopping`",
    "cosine": "`CosineDecay`",
}
BUDGETS = {
    ("held", "ensemble"): "`WarmupStableDecay`, one run's epochs",
    ("restart x1", "ensemble"): '`restart="all"`, one run\'s epochs',
    ("restart x2", "ensemble"): '`restart="all"`, two runs\' epochs',
    ("cosine x2", "calibrated"): "One model, two runs' epochs",
    ("deep ensemble", "ensemble"): "Five separate runs",
}
ONE_RUN = "deep ensemble", "calibrated"


def means(rows, script, model, score="loss"):
    """For each task, the mean over the seeds."""
    own = [row for row in rows if (row["script"], row["model"]) == (script, model)]
    names = dict.fromkeys(row["task"] for row in own)
    return {name: fmean(float(r[score]) for r in own if r["task"] == name) for name in names}


def falls(rows, before, after, score="loss"):
    """For each task, by how many percent the score of `after` is below that of `before`."""
    old, new = (means(rows, *one, score) for one in (before, after))
    return {name: 100 * (1 - new[name] / old[name]) for name in old}


def as_text(rows):
    scripts = [["Script", "Loss", "Worst task", "Error", "Loss, against the calibrated model"]]
    for script, title in SCRIPTS.items():
        single, ensemble = (script, "single"), (script, "ensemble")
        loss, error = (falls(rows, single, ensemble, one).values() for one in ("loss", "error"))
        calibrated = falls(rows, (script, "calibrated"), ensemble).values()
        figures = fmean(loss), min(loss), fmean(error), fmean(calibrated)
        scripts.append([title, *(f"{one:.1f}%" for one in figures)])
    budgets = [["Recipe", "Loss", "Worst task", "Error", "Share of five runs' gain"]]
    whole = fmean(falls(rows, ONE_RUN, ("deep ensemble", "ensemble")).values())
    for recipe, title in BUDGETS.items():
        loss, error = (falls(rows, ONE_RUN, recipe, one).values() for one in ("loss", "error"))
        figures = (f"{one:.1f}%" for one in (fmean(loss), min(loss), fmean(error)))
        budgets.append([title, *figures, f"{fmean(loss) / whole:.0%}"])
    return "\n\n".join(map(_markdown, (scripts, budgets)))


def figure(rows):
    from matplotlib.figure import Figure

    result = Figure((11, 4.2), layout="constrained")
    left, right = result.subplots(1, 2, sharey=True)
    watched = {t: falls(rows, (one, "single"), (one, "ensemble")) for one, t in SCRIPTS.items()}
    restarted = {title: falls(rows, ONE_RUN, recipe) for recipe, title in BUDGETS.items()}
    panels = (
        (left, watched, "One added line, against the script's best epoch", 0),
        (right, restarted, "A budget, against one calibrated cosine run", len(watched)),
    )
    for ax, series, title, first_color in panels:
        height = 0.8 / len(series)
        for index, (label, by_task) in enumerate(series.items()):
            places = [place - 0.4 + (index + 0.5) * height for place in range(len(by_task))]
            style = {"label": label.replace("`", ""), "color": f"C{first_color + index}"}
            ax.barh(places, list(by_task.values()), height, **style)
        ax.axvline(0, color="black", linewidth=0.8)
        ax.set(title=title, xlabel="Fall in test loss, %", axisbelow=True)
        ax.grid(axis="x", alpha=0.3)
        ax.legend(fontsize="x-small", loc="center right")
    left.set_yticks(range(len(by_task)), list(by_task))
    left.invert_yaxis()
    return result


def _markdown(table):
    lines = [f"| {' | '.join(row)} |" for row in table]
    return "\n".join([lines[0], "|---" * len(table[0]) + "|", *lines[1:]])
