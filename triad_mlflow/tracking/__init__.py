"""The MLflow integration: flavor, serving, evaluator plugin, gate, monitor and Spark."""
