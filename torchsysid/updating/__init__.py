"""`update`: bringing a fitted model up to date with new data, without its old data."""
