from charm_gpusched.api.notebook import ProgressBar


def test_the_time_left_does_not_count_the_first_model_load(monkeypatch):
    now = 0
    monkeypatch.setattr("time.monotonic", lambda: now)
    bar = ProgressBar("train", workers=2)
    bar.begin_call(24)
    now = 601
    bar.count(["done", "done"])
    assert "left" not in bar.render()[0]
    now = 602
    bar.count(["done", "done"])
    assert bar.render()[0] == "train: 4/24 done, 10m02s, 10.0s left"
