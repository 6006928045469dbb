"""The command line, and the settings that it comes to."""

import argparse
import math
from pathlib import Path

from examples.snapshot_paper import data, methods, networks, paper


def number(kind, least, below=math.inf):
    """An argparse type for numbers in a range."""

    def parse(text):
        if not least <= (value := kind(text)) < below:
            limit = f" and below {below}" * (below < math.inf)
            raise argparse.ArgumentTypeError(f"must be at least {least}{limit}, not {text}")
        return value

    parse.__name__ = kind.__name__
    return parse


def make_parser():
    parser = argparse.ArgumentParser(
        "python -m examples.snapshot_paper",
        description="Train one method on one data set, and write OUT/result.json. The same "
        "command resumes an interrupted run. Defaults are the paper's.",
    )
    count, rate = number(int, 1), number(float, 1e-9)
    add = parser.add_argument
    add("--network", choices=networks.NETWORKS, required=True)
    add(
        "--data",
        required=True,
        help=f"{', '.join(data.NAMES)}, Tiny ImageNet's folder, or an .npz file with "
        f"{', '.join(data.NPZ_KEYS)}",
    )
    add("--method", choices=methods.METHODS, required=True)
    add("--out", type=Path, required=True, help="a directory for this run alone")
    add("--epochs", type=count, help="required, but for the paper's networks on CIFAR")
    add("--seed", type=number(int, 0, 2**31), default=0, help="of weights, order and crops (0)")
    add("--batch-size", type=count, help=f"images in a step, on all devices ({paper.BATCH_SIZE})")
    add("--learning-rate", type=rate, help=f"the first or peak rate ({paper.LEARNING_RATE})")
    add("--l2", type=number(float, 0), help=f"times a weight is added to its gradient ({paper.L2})")
    add("--num-snapshots", type=count, help="where a method takes several (5, or 6 for DenseNets)")
    add("--precision", choices=("float32", "mixed_bfloat16", "mixed_float16"), help="(float32)")
    add("--augment", action=argparse.BooleanOptionalAction, help="crop and flip (but for SVHN)")
    add("--distribute", action="store_true", help="divide each batch among this machine's devices")
    add("--validation", type=number(int, 0), default=0, help="judge on so many training images")
    add("--train-size", type=count, help="train on so many images only")
    add("--data-dir", help="where tensorflow-datasets keeps its files")
    add("--backup-seconds", type=number(float, 0), default=30, help="least time between two (30)")
    add("--verbose", type=int, choices=(0, 1, 2), default=2, help="1 shows steps, 2 epochs (2)")
    add = parser.add_argument_group("variations of --method redraw").add_argument
    add("--first-cycle", type=number(float, 0, 1), help="its share of the run; 0 for an equal one")
    add("--reinitialize", type=number(int, 0), help="the last layers to redraw at each restart")
    add("--restart-peak", type=rate, help="later peaks, as a multiple of the first")
    add("--restart-warmup", type=number(float, 0, 1), help="share of a later cycle spent rising")
    add("--triangular", action="store_true", default=None, help="lines in place of cosines")
    add("--rescale", action="store_true", default=None, help="redrawn weights keep their norms")
    return parser


def parse(arguments=None):
    """The options, and as a dict the settings among them: those that decide the result."""
    parser = make_parser()
    options = parser.parse_args(arguments)
    name = data.name_of(options.data)
    defaults, ours = paper.recipe(options.network, name), methods.redraw_recipe(options.network)
    given = {key: value for key, value in vars(options).items() if value is not None}
    if options.method == "redraw":
        defaults.update(ours)
    elif strays := sorted(given.keys() & ours.keys() - defaults.keys()):
        parser.error(f"--{strays[0].replace('_', '-')} goes with --method redraw only")
    settings = {"network": options.network, "data": name, "method": options.method}
    settings.update({key: given.get(key, value) for key, value in defaults.items()})
    settings.update(
        {key: getattr(options, key) for key in ("distribute", "validation", "train_size", "seed")}
    )
    if settings["epochs"] is None:
        parser.error(f"--epochs is required: there is no default for {options.network} on {name}")
    if options.method in methods.SINGLE_MODELS:
        settings["num_snapshots"] = 1
    elif settings["num_snapshots"] < 2 and options.method != "best":
        parser.error(f"--method {options.method} needs two snapshots. For one, use --method cosine")
    return options, settings
