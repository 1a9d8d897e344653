"""From slides to feature sets: the recipe, the inference path and the Dask job."""
