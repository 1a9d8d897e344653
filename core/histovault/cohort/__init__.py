"""Tables, ids, labels and folds."""
