"""Train one method on one data set, and write OUT/result.json."""

import sys

from examples.snapshot_paper import experiment, options


def main(arguments=None):
    try:
        result = experiment.run(*options.parse(arguments))
    except KeyboardInterrupt:
        sys.exit("\nInterrupted. The same command resumes the run.")
    print(f"Error {result['error']:.2f}%, log loss {result['log_loss']:.4f}")
    return result


if __name__ == "__main__":
    main()
