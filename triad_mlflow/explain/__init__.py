"""The explainer and its explanations, how they are built, and their tables and records."""
