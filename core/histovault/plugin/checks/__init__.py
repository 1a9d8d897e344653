"""The conformance checks: one trial for each kind of plugin."""
