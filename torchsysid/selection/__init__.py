"""From recordings to the best model: `identify`, and the search behind it."""
