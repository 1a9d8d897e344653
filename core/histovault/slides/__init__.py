"""Finding slides, reading their pixels and laying tile grids on them."""
