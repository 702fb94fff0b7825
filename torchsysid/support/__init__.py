"""Plumbing shared by every layer; it knows nothing about system identification."""
