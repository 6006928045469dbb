"""Each method as a learning rate and the arguments of `SnapshotCheckpoint`."""

import keras

import keras_snapshot as ks

METHODS = ("single", "cosine", "dropout", "nocycle", "singlecycle", "snapshot", "best")


def rate_and_arguments(options, steps):
    """For a run of `steps` steps."""
    peak, count = options.learning_rate, options.num_snapshots
    falls = keras.optimizers.schedules.PiecewiseConstantDecay(
        [steps // 2 - 1, steps * 3 // 4 - 1], [peak, peak / 10, peak / 100]
    )
    match options.method:
        case "single" | "dropout":
            return falls, {"save_at_steps": [steps]}
        case "nocycle":
            return falls, {"save_at_steps": [steps * (i + 1) // count for i in range(count)]}
        case "cosine":
            return peak, {"num_snapshots": 1}
        case "snapshot":
            return peak, {"num_snapshots": count}
        case "singlecycle":
            return peak, {"num_snapshots": count, "reinitialize": "all"}
    arguments = {"num_snapshots": count, "reinitialize": options.reinitialize or None}
    if (options.restart_peak, options.restart_warmup, options.triangular) == (1, 0, False):
        return peak, {**arguments, "first_cycle": options.first_cycle}
    return _shaped_restarts(options, steps), arguments


def _shaped_restarts(options, steps):
    later = options.num_snapshots - 1
    length = round(steps * (1 - options.first_cycle) / later)
    kind, warmup = ks.CosineCycles, options.restart_warmup
    if options.triangular:
        kind, warmup = ks.TriangularCycles, 0.5
    return kind(
        [options.learning_rate, *[options.learning_rate * options.restart_peak] * later],
        cycle_lengths=[steps - later * length, *[length] * later],
        warmup_steps=[0, *[int(warmup * length)] * later],
    )
