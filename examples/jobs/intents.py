"""Fine-tune MiniLM from KerasHub on raw sentences, with LoRA or in full, and serve its ensemble."""

import itertools

import keras
import keras_hub
import numpy as np

import keras_snapshot as ks
from examples.jobs.common import parser_for, served

OPENINGS = ["", "Hello, ", "Help: ", "Sorry, but ", "Quick question: ", "Once again, "]
INTENTS = [
    ["my card has not come", "where is my new card", "the card is still in the post"],
    ["I was charged twice", "one payment shows two times", "why is this fee doubled"],
    ["I forgot my PIN", "how do I reset the code", "the PIN is blocked"],
]


def made_up():
    """A few sentences, for a trial without data."""
    rows = [
        (opening + sentence, label)
        for label, sentences in enumerate(INTENTS)
        for opening, sentence in itertools.product(OPENINGS, sentences)
    ]
    x, y = map(np.array, zip(*rows, strict=True))
    parts = np.split(np.random.default_rng(0).permutation(len(x)), [32, 43])
    return [(x[part], y[part]) for part in parts]


def read(path):
    with np.load(path) as file:
        return [(file[f"x_{part}"], file[f"y_{part}"]) for part in ("train", "val", "test")]


def show(name, logits, labels):
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)(labels, logits)
    print(f"{name} accuracy {np.mean(logits.argmax(axis=1) == labels):.4f}, log loss {loss:.4f}")


def main():
    parser = parser_for("intents", __doc__, epochs=5)
    parser.add_argument("--data", help="an .npz with x_ and y_ for train, val and test")
    parser.add_argument("--full", action="store_true", help="train every weight, without LoRA")
    options = parser.parse_args()
    keras.utils.set_random_seed(0)
    train, validation, (texts, labels) = read(options.data) if options.data else made_up()

    model = keras_hub.models.TextClassifier.from_preset(
        "hf://sentence-transformers/all-MiniLM-L6-v2", num_classes=int(train[1].max()) + 1
    )
    model.preprocessor.sequence_length = 32 if options.data else 12
    if not options.full:
        model.backbone.enable_lora(4)
    model.compile(keras.optimizers.Adam(2e-4 if options.full else 3e-3))
    best = ks.EnsembleCheckpoint(options.out / "run", max_members=5 if options.data else 2)
    model.fit(
        *train,
        batch_size=32 if options.data else 8,
        epochs=options.epochs,
        validation_data=validation,
        shuffle=False,
        callbacks=[best],
        verbose=2,
    )

    ensemble = ks.SnapshotEnsemble.from_directory(options.out / "run")
    ratio = ensemble.count_params() / model.count_params()
    print(f"Members: {len(ensemble.members)}, with the weights of {ratio:.2f} models")
    show("The model's", model.predict(texts, verbose=0), labels)
    if options.data:
        show(
            "The average's",
            ks.average_weights(ensemble, train[0]).predict(texts, verbose=0),
            labels,
        )
    show("Served", served(ensemble, options.out, text=texts)["logits"], labels)


if __name__ == "__main__":
    main()
