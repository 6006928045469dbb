"""Timing models side by side, through each interface that serves them."""

import gc
import statistics
import time

import keras
import numpy as np

ON_TENSORFLOW = keras.backend.backend() == "tensorflow"
ON_JAX = keras.backend.backend() == "jax"


def median_seconds(functions, seconds, rounds=5):
    """The median time of each function, with all of them taking turns, in rotating order."""
    for function in functions.values():
        function()
    times, deadline, names = {name: [] for name in functions}, time.perf_counter() + seconds, []
    gc.collect()
    while len(next(iter(times.values()))) < rounds or time.perf_counter() < deadline:
        names = [*names[1:], names[0]] if names else list(functions)
        for name in names:
            start = time.perf_counter()
            functions[name]()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(own) for name, own in times.items()}


def averaged_by_hand(members):
    for number, member in enumerate(members):
        member.name = f"member_{number}"
    inputs = keras.Input(batch_shape=members[0].inputs[0].shape, dtype=members[0].inputs[0].dtype)
    model = keras.Model(inputs, keras.layers.Average()([member(inputs) for member in members]))
    model.compile()
    return model


def jitted(model):
    """`model` as a JAX program serves it, with none of Keras's work around each call."""
    import jax

    call = jax.jit(lambda state, x: model.stateless_call(*state, x)[0])
    parts = model.trainable_variables, model.non_trainable_variables
    state = [[one.value.copy() for one in part] for part in parts]  # `predict` uses its own up.
    return lambda x: call(state, x)


def compare(title, models, members, x, batch_sizes, folder, seconds):
    """Print how much faster each of `models` is than the faster hand-made ensemble of `members`.

    Each interface goes through all of `x(batch_size)`. Returns the times by interface and size.
    """
    models = {**models, "one member": members[-1], "Average": averaged_by_hand(members)}
    served = {}
    if ON_TENSORFLOW:
        import tensorflow as tf

        for name, model in models.items():
            model.export(folder / title / name, verbose=False)
            served[name] = tf.saved_model.load(str(folder / title / name))
    compiled = {name: jitted(model) for name, model in models.items() if ON_JAX}
    results = {}
    for size in batch_sizes:
        rows = x(size)
        batches = [rows[start : start + size] for start in range(0, len(rows), size)]

        def each_batch(function, batches=batches):
            return lambda: [keras.ops.convert_to_numpy(function(batch)) for batch in batches]

        def predicting(*some, rows=rows, size=size):
            return lambda: np.mean([one.predict(rows, size, verbose=0) for one in some], axis=0)

        interfaces = {
            "call": {name: each_batch(model) for name, model in models.items()},
            "predict": {name: predicting(model) for name, model in models.items()},
            "predict_on_batch": {n: each_batch(one.predict_on_batch) for n, one in models.items()},
            "SavedModel": {name: each_batch(one.serve) for name, one in served.items()},
            "jax.jit": {name: each_batch(one) for name, one in compiled.items()},
        }
        interfaces["predict"]["loop"] = predicting(*members)
        for interface, functions in interfaces.items():
            if functions:
                times = results[interface, size] = median_seconds(functions, seconds)
                baseline = min(times["Average"], times.get("loop", np.inf))
                ratios = ", ".join(
                    f"{name} {baseline / times[name]:.2f}x" for name in models if name != "Average"
                )
                milliseconds = 1000 * baseline / len(batches)
                print(f"{title}, {interface}, {size}: {milliseconds:.2f} ms; {ratios}", flush=True)
    return results
