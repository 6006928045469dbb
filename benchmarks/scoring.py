"""The time and memory of `report` and of tuning, on members whose outputs cost nothing to make.

Each member looks its outputs up in a small table, so the figures are those of reading and scoring.
"""

import argparse
import time
import tracemalloc

import keras
import numpy as np

import keras_snapshot as ks

TABLE_ROWS = 512


def lookups(options):
    """An ensemble, inputs and labels. The members' error is about 30%."""
    generator = np.random.default_rng(0)
    shape = (TABLE_ROWS, options.classes)
    truth = generator.integers(options.classes, size=TABLE_ROWS)
    shared = 2 * generator.normal(size=shape) + 9 * np.eye(options.classes)[truth]
    members = []
    for _ in range(options.members):
        table = keras.layers.Embedding(*shape, weights=[shared + generator.normal(size=shape)])
        inputs = keras.Input(options.pixels, dtype="int32")
        members.append(keras.Model(inputs, keras.layers.Softmax()(table(inputs))))
    x = generator.integers(TABLE_ROWS, size=(options.samples, *options.pixels), dtype="int32")
    return ks.SnapshotEnsemble(members), x, truth.astype("int32")[x]


def measure(title, task, own_bytes):
    """Time one run, and trace the allocations of a second, since tracing is slow."""
    start, cpu = time.perf_counter(), time.process_time()
    result = task()
    seconds, cpu = time.perf_counter() - start, time.process_time() - cpu
    tracemalloc.start()
    task()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    print(
        f"{title:28} {seconds:6.1f} s ({cpu:.1f} s of CPU), peak {peak / 2**20:7.1f} MiB: "
        f"{peak / own_bytes:.3f} of the outputs",
        flush=True,
    )
    return result


def main(options):
    ensemble, x, y = lookups(options)
    own_bytes = 4 * x.size * options.classes * options.members
    print(f"{keras.backend.backend()}: the members' outputs are {own_bytes / 2**20:,.0f} MiB")
    data = {"x": x, "y": y, "batch_size": options.batch_size, "verbose": 0}
    measure("report", lambda: ks.report(ensemble, **data), own_bytes)
    if options.report_only:
        return
    calibrated = measure("calibrate", lambda: ks.calibrate(ensemble, **data), own_bytes)
    for function in ks.conformalize, ks.build_cascade:
        measure(function.__name__, lambda own=function: own(ensemble, **data), own_bytes)
    for title, subject, metric in (
        ("select_members", ensemble, None),
        ("select_members, by error", ensemble, "error"),
        ("select_members, calibrated", calibrated, None),
    ):
        measure(
            title, lambda e=subject, m=metric: ks.select_members(e, **data, metric=m), own_bytes
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=50_000)
    parser.add_argument("--classes", type=int, default=1_000)
    parser.add_argument("--members", type=int, default=6)
    parser.add_argument("--pixels", type=int, nargs="*", default=(), help="as in: 128 128")
    parser.add_argument("--batch-size", type=int)
    parser.add_argument("--report-only", action="store_true")
    main(parser.parse_args())
