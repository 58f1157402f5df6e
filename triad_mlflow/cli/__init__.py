"""The `triad-mlflow` command: arguments, printing and exit codes."""
