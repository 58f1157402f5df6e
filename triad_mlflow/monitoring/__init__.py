"""Monitoring a model period by period: drift, delayed outcomes, policy checks and history."""
