"""Update the results in docs/validation.md: `python -m benchmarks.validation [STUDY...]`."""

import sys

from benchmarks import (
    validation_holdout,
    validation_pipelines,
    validation_replication,
    validation_sides,
    validation_support,
    validation_synthetic,
)
from benchmarks.validation_output import DOCS_DIRECTORY

STUDIES = {
    "replication": validation_replication.run_study,
    "holes": validation_support.run_study,
    "generators": validation_synthetic.run_study,
    "holdouts": validation_holdout.run_study,
    "pipelines": validation_pipelines.run_study,
    "sides": validation_sides.run_study,
}


def update_results(name):
    """Run a study, print its results, and write them between its markers in the page."""
    sections = STUDIES[name]()
    print(*sections, sep="\n\n", end="\n\n", flush=True)

    page_path = DOCS_DIRECTORY / "validation.md"
    start_marker = f"<!-- {name} -->"
    end_marker = f"<!-- /{name} -->"
    prefix, remainder = page_path.read_text("utf-8").split(start_marker)
    _, suffix = remainder.split(end_marker)
    content = "\n\n".join([prefix + start_marker, *sections, end_marker + suffix])
    page_path.write_text(content, "utf-8")


if __name__ == "__main__":
    for name in sys.argv[1:] or STUDIES:
        update_results(name)
