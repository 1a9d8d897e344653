"""Model versions and their audits, on MLflow."""
