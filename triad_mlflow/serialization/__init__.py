"""The stored format of an explainer: its schema, its migrations, and reading and writing it."""
