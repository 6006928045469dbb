"""Each method as a learning rate and the arguments of its callback."""

import math

import keras

import keras_snapshot as ks

METHODS = ("single", "cosine", "dropout", "nocycle", "singlecycle", "snapshot", "redraw", "best")
SINGLE_MODELS = ("single", "cosine", "dropout")
LOG_LOSS = "sparse_categorical_crossentropy"  # As a metric, it has no L2 penalty.
PLAIN_CYCLES = {
    "first_cycle": 0,
    "reinitialize": 0,
    "restart_peak": 1,
    "restart_warmup": 0,
    "triangular": False,
    "rescale": False,
}
# In layers with weights, of which a normalization is one.
LAST_BLOCK_AND_HEAD = {
    **dict.fromkeys(("resnet20", "resnet110", "wide_resnet32"), 5),
    **dict.fromkeys(("wide_resnet16_4", "small_resnet", "densenet40", "densenet100"), 6),
    **dict.fromkeys(("cifar_convnet", "convnet", "mlp"), 3),
    "resnet50": 7,
}


def images_to_choose_on(method, available):
    """How many of the training images a method holds out, and does not train on."""
    return min(1000, math.ceil(available / 10)) if method == "best" else 0


def redraw_recipe(network):
    """The settings of `--method redraw`: the paper's cycles, redrawing the last block and head."""
    return {**PLAIN_CYCLES, "reinitialize": LAST_BLOCK_AND_HEAD[network]}


def rate_and_arguments(settings, steps):
    """For a run of `steps` steps."""
    peak, count = settings["learning_rate"], settings["num_snapshots"]
    match settings["method"]:
        case "single" | "dropout" | "nocycle":
            falls = keras.optimizers.schedules.PiecewiseConstantDecay(
                [steps // 2 - 1, steps * 3 // 4 - 1], [peak, peak / 10, peak / 100]
            )
            return falls, {"save_at_steps": [steps * (i + 1) // count for i in range(count)]}
        case "cosine" | "snapshot":
            return peak, {"num_snapshots": count}
        case "best":
            return peak, {
                "max_members": count,
                "restart": "all",
                "monitor": LOG_LOSS,
                "mode": "min",
            }
        case "singlecycle":
            return peak, {"num_snapshots": count, "reinitialize": "all"}
    arguments = {"num_snapshots": count, "reinitialize": settings["reinitialize"] or None}
    if settings["restart_peak"] != 1 or settings["restart_warmup"] or settings["triangular"]:
        return _shaped_restarts(settings, steps), arguments
    return peak, {**arguments, "first_cycle": settings["first_cycle"] or None}


def _shaped_restarts(settings, steps):
    peak, later = settings["learning_rate"], settings["num_snapshots"] - 1
    length = round(steps * (1 - (settings["first_cycle"] or 1 / (later + 1))) / later)
    kind, warmup = ks.CosineCycles, settings["restart_warmup"]
    if settings["triangular"]:
        kind, warmup = ks.TriangularCycles, warmup or 0.5
    return kind(
        [peak, *[peak * settings["restart_peak"]] * later],
        cycle_lengths=[steps - later * length, *[length] * later],
        warmup_steps=[0, *[int(warmup * length)] * later],
    )
