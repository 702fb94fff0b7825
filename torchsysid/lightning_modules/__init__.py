"""Lightning modules and data modules that train a dynamic model under the user's Trainer."""
