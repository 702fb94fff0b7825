"""The logistic loss, its annealing, Levenberg-Marquardt, and their Lightning module.

This layer sees models only as an `Objective`: residuals and normal equations.
"""
