"""Dynamic models: a regressor, wired into a feedback loop."""
