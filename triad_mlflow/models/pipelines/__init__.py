"""Every model as a pipeline: input columns, any steps, estimators and an output transform."""
