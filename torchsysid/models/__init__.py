"""The model classes: their settings, their channels, and a `fit` that calls the layers below."""
