"""Runs SavedModels with TensorFlow alone: python serve.py FOLDER..."""

import json
import sys
from pathlib import Path

sys.modules["keras"] = sys.modules["keras_snapshot"] = sys.modules["jax"] = None

import tensorflow as tf  # noqa: E402

for folder in map(Path, sys.argv[1:]):
    serve = tf.saved_model.load(str(folder / "model")).signatures["serving_default"]
    specs = serve.structured_input_signature[1]
    answers = []
    for request in json.loads((folder / "requests.json").read_text()):
        tensors = {name: tf.constant(value, specs[name].dtype) for name, value in request.items()}
        answers.append({name: value.numpy().tolist() for name, value in serve(**tensors).items()})
    (folder / "answers.json").write_text(json.dumps(answers))
