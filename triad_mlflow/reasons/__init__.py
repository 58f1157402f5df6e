"""Adverse-action reasons: the policy, the code book, and the ranked result."""
