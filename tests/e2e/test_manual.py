"""The manual's samples run, and its links lead somewhere."""

import re
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

from charm_gpusched import read_checkpoint
from support.apps import app
from support.conditions import require, wait_until

ROOT = Path(__file__).parents[2]
PAGES = sorted((ROOT / "docs").glob("*.md"))
PORTING, RECIPES = ROOT / "docs" / "porting.md", ROOT / "docs" / "recipes.md"


def samples(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def run_plain(machines, source):
    return machines.spawn(sys.executable, machines.write("plain.py", source)).wait(check=True)


def test_the_readmes_first_program_on_two_hosts_of_two_gpus(two_hosts):
    two_hosts.driver.set(2)
    _, program = samples(ROOT / "README.md", "python")
    places = re.findall(r"'(host[ab])', \[(\d)\]", two_hosts.run(program, 6).output)
    assert sorted(places) == [(host, gpu) for host in ("hosta", "hostb") for gpu in "01"]


def test_the_readmes_plain_program(local):
    local.driver.set(2)
    program, _ = samples(ROOT / "README.md", "python")
    assert "Pool(" in program
    assert re.search(r"[1-9]\d* tasks done, 0 failed", run_plain(local, program).output)


@pytest.mark.slow
def test_the_samples_in_docs(local):
    """Those that make a Pool are scripts. The others follow each other in one main()."""
    local.driver.set(2)
    (settings,) = (sample for page in PAGES for sample in samples(page, "toml"))
    local.write("charm-gpusched.toml", settings)
    pages = [page for page in PAGES if page not in (PORTING, RECIPES)]
    code = [sample for page in pages for sample in samples(page, "python")]
    scripts = [sample for sample in code if "Pool(" in sample]
    parts = [sample for sample in code if sample not in scripts]
    body = "\n".join(f"{sample}\nprint('sample ran')" for sample in parts)
    top = "import numpy\nconfigs = [0.1, 0.2]\ndef train(rate): return rate"
    assert local.run(app(body, top), 3).output.count("sample ran") == len(parts) > 5
    assert scripts
    for sample in scripts:
        run_plain(local, f"from charm_gpusched import Pool, Resources, context\n{top}\n{sample}")


@pytest.mark.slow
def test_the_ported_script_gives_the_serial_numbers_and_resumes(local):
    require(find_spec("torch"), "this test needs torch")
    local.driver.set(2)
    local.environment["OMP_NUM_THREADS"] = "1"  # The number of threads changes how sums round.
    serial, replacement = samples(PORTING, "python")
    resumable = 'pool.map(train, configs, checkpoint="sweep")'
    assert resumable in PORTING.read_text()
    replacement = replacement.replace("pool.map(train, configs)", resumable)
    ported = serial.replace("results = [train(config) for config in configs]\n", replacement)
    expected = run_plain(local, serial).output.splitlines()[-1]
    assert expected.count("loss") == 6
    first, second = (run_plain(local, ported).output for _ in range(2))
    assert expected in first and "6 tasks done" in first
    assert expected in second and "6 taken from a checkpoint" in second


@pytest.mark.slow
@pytest.mark.parametrize("in_place", [False, True])
def test_the_embedding_recipe_resumes_after_a_kill(local, in_place):
    require(find_spec("torch"), "this test needs torch")
    local.driver.set(2)
    script, other_end, *_ = samples(RECIPES, "python")
    if in_place:
        script = script[: script.index("vectors = ")] + other_end
    texts = [f"Line {number}" for number in range(1000)]
    local.write("corpus.txt", "\n".join(texts))
    # In the first run, the last of the four batches never ends.
    hold = 'while "Line 999" in lines and not Path("release").exists(): time.sleep(0.05)'
    script = "import time\n" + script.replace("(lines):\n", f"(lines):\n    {hold}\n")

    program = local.spawn(sys.executable, local.write("plain.py", script))
    checkpoint = local.directory / "embedded"
    wait_until(lambda: any(checkpoint.rglob("*.results")), 60, lambda: program.output)
    wait_until(lambda: len(read_checkpoint(checkpoint)) == 3, explain=lambda: program.output)
    local.kill(program)
    local.wait_until_no_process_is_left()
    local.write("release", "")
    script += 'np.save("weights.npy", load_model().weight.detach().cpu())'
    assert "3 taken from a checkpoint" in run_plain(local, script).output

    weights = np.load(local.directory / "weights.npy")
    expected = [weights[list(text.encode().ljust(128))].mean(axis=0) for text in texts]
    np.testing.assert_allclose(np.load(local.directory / "vectors.npy"), expected, atol=1e-5)


@pytest.mark.slow
def test_the_recipe_for_analysing_a_sweep_also_after_a_resume(local):
    require(find_spec("pandas"), "this test needs pandas")
    local.driver.set(2)
    *_, sweep, analysis = samples(RECIPES, "python")
    outputs = []
    for _ in range(2):
        run_plain(local, sweep)
        outputs.append(run_plain(local, analysis).output)
    assert outputs[0] == outputs[1]
    assert outputs[0].count("ValueError: diverged") == 3 and "best rate: 0.3" in outputs[0]


def test_links():
    links = [
        (page, *link)
        for page in [*ROOT.glob("*.md"), *PAGES]
        for link in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text())
    ]
    assert any(anchor for _, _, anchor in links)
    for page, target, anchor in links:
        linked = page.parent / target if target else page
        assert linked.exists(), f"{page.name} links to {target}"
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text().lower(), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]
            assert anchor in anchors, f"{page.name} links to {target}#{anchor}"
