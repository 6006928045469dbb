"""The command line, and the last step, that the jobs share."""

import argparse
from pathlib import Path

import tensorflow as tf


def parser_for(name, description, epochs):
    parser = argparse.ArgumentParser(f"python -m examples.jobs.{name}", description=description)
    parser.add_argument("--out", type=Path, default=Path("runs", name), help="a new directory")
    parser.add_argument("--epochs", type=int, default=epochs)
    return parser


def parse_options(name, description, epochs):
    return parser_for(name, description, epochs).parse_args()


def served(model, folder, **inputs):
    """Export `model`, and call it by name as TensorFlow Serving would."""
    model.export(folder / "serving/1", verbose=False)
    serve = tf.saved_model.load(str(folder / "serving/1")).signatures["serving_default"]
    answer = serve(**{name: tf.constant(values) for name, values in inputs.items()})
    return {name: tensor.numpy() for name, tensor in answer.items()}
