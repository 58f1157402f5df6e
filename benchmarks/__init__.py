"""Speed benchmarks and validation studies, which produce the tables in the documentation."""
