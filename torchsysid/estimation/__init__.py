"""Training a plant on its free-run error. This layer sees transitions, not model classes."""
