"""Tasks, bags, the trainer, saved models and prediction."""
