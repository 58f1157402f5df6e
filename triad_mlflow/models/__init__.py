"""Turns a user's fitted model into a `Model`. Only this package imports the model libraries.

`contracts` defines the interfaces, `builder` is the one path that every model takes, and `adapters`
holds what is specific to each library.
"""
