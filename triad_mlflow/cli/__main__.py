"""The entry point of the command's process."""

import gc

from triad_mlflow.cli.main import main

_OBJECTS_PER_COLLECTION = 100_000


def run() -> None:
    """Run the command, with fewer garbage collections than by default."""
    # Importing the libraries creates a million objects, which each collection would traverse.
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    try:
        main()
    finally:
        gc.freeze()


if __name__ == "__main__":
    run()
