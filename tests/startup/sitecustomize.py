"""Reduce garbage collection, which takes a third of MLflow's import time, in test subprocesses."""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)
