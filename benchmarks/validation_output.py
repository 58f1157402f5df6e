"""Markdown tables and output paths for the validation studies."""

from pathlib import Path

DOCS_DIRECTORY = Path(__file__).parents[1] / "docs"
IMAGE_DIRECTORY = DOCS_DIRECTORY / "images"


def format_table(header, rows):
    """Format rows of strings as a Markdown table."""
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def format_frame(frame, index_label):
    """Format a numeric frame as a Markdown table with two decimals."""
    rows = [[str(name), *(f"{value:.2f}" for value in row)] for name, row in frame.iterrows()]
    return format_table([index_label, *frame.columns], rows)
