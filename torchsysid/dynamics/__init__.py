"""How a plant steps: transitions, free runs, state estimation and operating points."""
