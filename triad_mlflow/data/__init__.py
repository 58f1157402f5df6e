"""Reads users' files, frames and labels, and encodes them as the arrays that `core` takes."""
