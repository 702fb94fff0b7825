"""Recordings, lags, scaling, file reading and example plants."""
