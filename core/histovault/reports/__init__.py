"""Figures, pages and heatmaps."""
