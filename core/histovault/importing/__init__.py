"""Features of other tools into a feature set, and out again."""
