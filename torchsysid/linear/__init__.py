"""Linear systems on arrays: subspace identification, smoothing and Kalman filters."""
