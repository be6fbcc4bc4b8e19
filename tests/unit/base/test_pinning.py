"""Which of the user's modules travel with a call although the caller has not imported them."""

from charm_gpusched.base.program import pinning
from charm_gpusched.base.program.sources import Code, Source


def test_a_named_package_brings_each_of_its_modules_once(tmp_path):
    for name in "trials/__init__", "trials/small", "trials/deep/__init__", "solo", "unnamed":
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / f"{name}.py").write_text("import solo" if name == "trials/small" else "")
    script = Source("app.py", b"def task():\n    import trials\n")
    named = pinning.named_in(Code({}, {}, [script]), [str(tmp_path)])
    assert sorted(named) == ["solo", "trials", "trials.deep", "trials.small"]
