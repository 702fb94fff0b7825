"""Static maps `(..., features) -> (..., outputs)`, and the flat form that they all lower to."""
