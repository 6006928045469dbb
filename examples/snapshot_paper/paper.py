"""The recipe and the figures of Snapshot Ensembles (Huang et al., ICLR 2017; arXiv 1704.00109)."""

DATA_SETS = {
    "cifar10": "CIFAR-10",
    "cifar100": "CIFAR-100",
    "svhn": "SVHN",
    "tiny_imagenet": "Tiny ImageNet",
}
BATCH_SIZE, LEARNING_RATE, L2, DROPOUT = 64, 0.1, 1e-4, 0.2
SNAPSHOT_RATES = (0.1, 0.2)
CIFAR_EPOCHS = {"resnet110": 200, "wide_resnet32": 200, "densenet40": 300, "densenet100": 300}
SIZES = {  # Training and test images.
    "cifar10": (50_000, 10_000),
    "cifar100": (50_000, 10_000),
    "svhn": (604_388, 26_032),
    "tiny_imagenet": (100_000, 10_000),
}

# Test error in percent, in the order of DATA_SETS.
ERRORS = {
    "resnet110": {
        "single": (5.52, 28.02, 1.96, 46.50),
        "nocycle": (5.49, 26.97, 1.78, 43.69),
        "singlecycle": (6.66, 24.54, 1.74, 42.60),
        "snapshot 0.1": (5.73, 25.55, 1.63, 40.54),
        "snapshot 0.2": (5.32, 24.19, 1.66, 39.40),
    },
    "wide_resnet32": {
        "single": (5.43, 23.55, 1.90, 39.63),
        "dropout": (4.68, 22.82, 1.81, 36.58),
        "nocycle": (5.18, 22.81, 1.81, 38.64),
        "singlecycle": (5.95, 21.38, 1.65, 35.53),
        "snapshot 0.1": (4.41, 21.26, 1.64, 35.45),
        "snapshot 0.2": (4.73, 21.56, 1.51, 32.90),
    },
    "densenet40": {
        "single": (5.24, 24.42, 1.77, 39.09),
        "dropout": (6.08, 25.79, 1.79, 39.68),
        "nocycle": (5.20, 24.63, 1.80, 38.51),
        "singlecycle": (5.43, 22.51, 1.87, 38.00),
        "snapshot 0.1": (4.99, 23.34, 1.64, 37.25),
        "snapshot 0.2": (4.84, 21.93, 1.73, 36.61),
    },
    "densenet100": {
        "single": (3.74, 19.25),
        "dropout": (3.65, 18.77),
        "nocycle": (3.80, 19.30),
        "singlecycle": (4.52, 18.38),
        "snapshot 0.1": (3.57, 18.12),
        "snapshot 0.2": (3.44, 17.41),
    },
}


def error(network, row, data):
    """The paper's figure for a cell, or `None`."""
    return dict(zip(DATA_SETS, ERRORS[network].get(row, ()), strict=False)).get(data)


def recipe(network, data):
    """The paper's settings. `epochs` is `None` where we have no figure for it."""
    return {
        "epochs": CIFAR_EPOCHS.get(network) if data in ("cifar10", "cifar100") else None,
        "batch_size": BATCH_SIZE,
        "learning_rate": LEARNING_RATE,
        "l2": L2,
        "num_snapshots": 6 if network.startswith("densenet") else 5,
        "precision": "float32",
        "augment": data != "svhn" and network != "mlp",
    }
