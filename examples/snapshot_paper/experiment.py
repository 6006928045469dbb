"""One run: train, or go on training, then judge the snapshots and write the result."""

import sys

import keras

import keras_snapshot as ks
from examples.snapshot_paper import data, judging, machine, methods, networks, paper, resuming
from examples.snapshot_paper.directory import Directory
from examples.snapshot_paper.rescaling import RescalingCheckpoint


def run(options, settings):
    """Take the run in `options.out` to its end, and return its result."""
    out = Directory(options.out, settings)
    train, judged, num_classes = data.load(
        options.data, options.data_dir, options.validation, options.train_size
    )
    out.check_data([train.checksum(), judged.checksum()])
    if out.result:
        print(f"The run in {out.path} has already finished.")
        return out.result

    keras.config.set_dtype_policy(settings["precision"])
    is_chosen = settings["method"] == "best"
    if not out.state["epoch_seconds"]:
        backup = resuming.Backup(out.backups, options.backup_seconds, is_chosen)
        if len(backup.seconds) < settings["epochs"]:
            with machine.distribution(options.distribute, settings["batch_size"]):
                _train(settings, train, num_classes, out, backup, options.verbose)
        out.end_training(backup.seconds)

    manifest, seconds = out.manifest, out.state["epoch_seconds"]
    if len(manifest["snapshots"]) < (1 if is_chosen else settings["num_snapshots"]):
        sys.exit(
            f"Training left {len(manifest['snapshots'])} of {settings['num_snapshots']} snapshots, "
            "so there is no result. If it diverged, try a lower --learning-rate in a new --out."
        )
    weights = None if is_chosen else "equal"
    ensemble = ks.SnapshotEnsemble.from_directory(out.snapshots, member_weights=weights)
    result = {
        # A network that never saw a flip or a shift is worse with them.
        **judging.judge(ensemble, judged, views=settings["augment"], verbose=options.verbose),
        "seconds": round(sum(seconds), 1),
        "first_epoch_seconds": round(seconds[0], 1),  # This one includes compilation.
        "schedule": _schedule(settings, train) if is_chosen else manifest["plan"]["schedules"][0],
        "snapshot_steps": [snapshot["step"] for snapshot in manifest["snapshots"]],
        "train_images": len(train),
        "judged_images": len(judged),
        "settings": settings,
        "versions": machine.versions(),
        "hardware": machine.hardware(options.distribute),
    }
    out.write_result(result)
    return result


def _steps_per_epoch(settings, train):
    held_out = methods.images_to_choose_on(settings["method"], len(train))
    return (len(train) - held_out) // settings["batch_size"]


def _schedule(settings, train):
    """What `restart` makes of the rate, though that lowers it only between epochs."""
    steps = settings["epochs"] * _steps_per_epoch(settings, train)
    rate = ks.WarmupStableDecay(settings["learning_rate"], steps)
    return keras.optimizers.schedules.serialize(rate)


def _train(settings, train, num_classes, out, backup, verbose):
    batch_size, epochs, seed = settings["batch_size"], settings["epochs"], settings["seed"]
    steps, validation = _steps_per_epoch(settings, train), {}
    if epochs * steps < settings["num_snapshots"]:
        sys.exit(
            f"{len(train)} training images in batches of {batch_size} give {epochs * steps} steps, "
            "fewer than the snapshots. Lower --batch-size or --num-snapshots, or raise --epochs."
        )
    kind = RescalingCheckpoint if settings.get("rescale") else ks.SnapshotCheckpoint
    if held_out := methods.images_to_choose_on(settings["method"], len(train)):
        train, chosen_on = train.divided(held_out, len(train) - held_out)
        kind, validation = ks.EnsembleCheckpoint, chosen_on.for_validation(batch_size)
    keras.utils.set_random_seed(seed)
    model = networks.build(
        settings["network"],
        train.sample(),
        num_classes,
        augment=settings["augment"],
        dropout=paper.DROPOUT * (settings["method"] == "dropout"),
        l2=settings["l2"],
        margin=train.margin,
    )
    rate, arguments = methods.rate_and_arguments(settings, epochs * steps)
    optimizer = keras.optimizers.SGD(rate, momentum=0.9, nesterov=True)
    metrics = ["accuracy", methods.LOG_LOSS] if held_out else ["accuracy"]
    model.compile(optimizer, methods.LOG_LOSS, metrics=metrics)

    out.begin_training()
    if done := len(backup.seconds):
        print(f"Resuming after epoch {done} of {epochs}")
    # A run that stopped before its first backup starts again, and takes the same snapshots.
    snapshots = kind(out.snapshots, overwrite=not done, verbose=verbose, **arguments)
    model.fit(
        train.for_training(batch_size, seed, range(done, epochs)),
        epochs=epochs,
        steps_per_epoch=steps,
        shuffle=False,
        verbose=verbose,
        callbacks=[snapshots, backup, resuming.SeedEachEpoch(seed)],
        **validation,
    )
