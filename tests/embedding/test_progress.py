import sys
from types import SimpleNamespace

from histovault import progress


def test_a_log_counts_only_finished_work(monkeypatch, capsys):
    monkeypatch.setattr(progress, "LOG_INTERVAL_S", 0)
    with progress.progress("Embedding", 1, "slides") as advance:
        for _ in range(10):
            advance(0.1)
    counts = [line.split(",")[0] for line in capsys.readouterr().err.splitlines()]
    assert counts == ["Embedding: 0 of 1 slides"] * 9 + ["Embedding: 1 of 1 slides"]


def test_a_notebook_gets_one_line_that_changes(monkeypatch):
    shown = {}

    def display(data, raw, display_id, update):
        assert update == (display_id in shown)
        shown[display_id] = data["text/plain"]

    monkeypatch.setitem(sys.modules, "ipykernel", SimpleNamespace())
    monkeypatch.setitem(sys.modules, "IPython.display", SimpleNamespace(display=display))
    with progress.progress("Embedding", 2, "slides") as advance:
        assert list(shown.values()) == ["Embedding: 0 of 2 slides"]
        advance(2)
    assert list(shown.values()) == ["Embedding: 2 of 2 slides"]
