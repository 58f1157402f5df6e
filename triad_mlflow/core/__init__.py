"""Numerical kernels and statistics on NumPy arrays.

A feature matrix `x` has shape (features, rows). NaN is a missing value, and a category is its
level index. The method's symbols are used throughout: `f` is a contribution, `r` and `v` are its
mean and variance across replicas, `tau2` is the signal variance and `w` is the support weight.
"""
