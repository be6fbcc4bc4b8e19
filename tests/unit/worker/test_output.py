"""A runner's output, on its way to the terminal and to its tasks' logs."""

import pytest

from charm_gpusched.worker.output import BAR_SECONDS, LineMarker, OutputSource, OutputStream


class Pipe:
    def __init__(self, place="a:0"):
        self.shown, self.logged = [], []
        self.marker = LineMarker()
        self.output = OutputStream(self.show, place, lambda *text: self.logged.append(text))
        self.source = OutputSource(job=1, is_setup=False, task=0)

    def show(self, text, mark):
        self.shown.append(self.marker.marked(text, mark))

    def write(self, *texts):
        for text in texts:
            self.output.feed(text.encode(), self.source)
            self.output.flush()


@pytest.fixture
def clock(monkeypatch):
    now = [0]
    monkeypatch.setattr("time.monotonic", lambda: now[0])
    return now


def test_each_attempt_gets_its_own_text():
    pipe = Pipe()
    for pipe.source, text in (
        (OutputSource(1, True, 0), "loading\n"),
        (OutputSource(1, False, 0), "no end"),
        (OutputSource(1, False, 1, attempt=2), "a\r\nb\n"),
    ):
        pipe.write(text)
    assert "".join(pipe.shown).splitlines() == [
        "[1.setup a:0] loading",
        "[1.0 a:0] no end",
        "[1.1 a:0] a",
        "[1.1 a:0] b",
    ]
    assert pipe.logged == [
        ("1.0", 0, "loading\n"),
        ("1.0", 0, "no end"),
        ("1.0", 0, "\n"),
        ("1.1", 2, "a\nb\n"),
    ]


def test_unfinished_lines_of_two_tasks_do_not_run_together():
    marker = LineMarker()
    pieces = ("one", "[a] "), ("two", "[b] "), (" more\n", "[b] "), ("late\n", "[a] ")
    shown = "".join(marker.marked(text, mark) for text, mark in pieces)
    assert shown == "[a] one\n[b] two more\n[a] late\n"


def test_a_bar_becomes_a_marked_line_now_and_then_and_at_its_end(clock):
    pipe = Pipe()
    for percent in range(101):
        clock[0] = percent * BAR_SECONDS / 40
        pipe.write(f"\r{percent}%")
    pipe.write("\n")
    assert pipe.shown == [f"[1.0 a:0] {percent}%\n" for percent in (0, 40, 80, 100)]


def test_a_line_that_is_printed_over_a_bar_is_kept(clock):
    pipe = Pipe()
    pipe.write("\r1%", "\r  \r", "a note\n", "\r2%", "\n")
    assert [text for *_, text in pipe.logged] == ["1%\n", "a note\n", "2%\n"]


def test_without_marks_a_bar_passes_as_it_is_but_does_not_fill_the_log(clock):
    pipe, texts = Pipe(place=None), [*(f"\r{percent}%" for percent in range(101)), "\n"]
    pipe.write(*texts)
    assert pipe.shown == texts
    assert [text for *_, text in pipe.logged] == ["0%\n", "100%\n"]
