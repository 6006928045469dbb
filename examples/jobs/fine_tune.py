"""Fine-tune a pretrained ResNet-18 from KerasHub on digits: first its head, and then all of it."""

import keras
import keras_hub
import numpy as np
from sklearn.datasets import load_digits

import keras_snapshot as ks
from examples.jobs.common import parse_options, served


def main():
    options = parse_options("fine_tune", __doc__, epochs=4)
    keras.utils.set_random_seed(0)
    digits = load_digits()
    images = np.repeat(digits.images[..., None] * 15, 3, axis=-1).astype("float32")
    train, test = (images[:400], digits.target[:400]), (images[-200:], digits.target[-200:])

    model = keras_hub.models.ImageClassifier.from_preset(
        "hf://timm/resnet18.a1_in1k", num_classes=10
    )
    model.preprocessor.image_size = (64, 64)
    for stage, rate in [("head", 1e-2), ("whole", 1e-3)]:
        model.backbone.trainable = stage == "whole"
        model.compile(keras.optimizers.Adam(rate))
        snapshots = ks.SnapshotCheckpoint(
            options.out / stage, num_snapshots=2, member_weights="equal"
        )
        model.fit(*train, epochs=options.epochs, shuffle=False, callbacks=[snapshots], verbose=2)

        ensemble = ks.SnapshotEnsemble.from_directory(options.out / stage)
        logits = served(ensemble, options.out / stage, images=test[0])["predictions"]
        print(f"{stage}: weights of {ensemble.count_params() / model.count_params():.2f} models")
        print(f"{stage}: served accuracy {(logits.argmax(axis=1) == test[1]).mean():.3f}")


if __name__ == "__main__":
    main()
