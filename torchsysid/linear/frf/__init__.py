"""The frequency response that signals show, on arrays: by local models, or period by period."""
