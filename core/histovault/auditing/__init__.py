"""Runs the analyses and gives the verdict."""
