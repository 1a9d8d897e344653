"""Looking into registered versions: listing, lineage and comparison."""
