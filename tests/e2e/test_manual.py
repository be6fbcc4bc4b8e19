"""The manual's samples run, and its links lead somewhere."""

import re
import sys
from pathlib import Path

from support.apps import app

ROOT = Path(__file__).parents[2]
PAGES = sorted((ROOT / "docs").glob("*.md"))


def samples(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def test_the_readmes_program_on_two_hosts_of_two_gpus(two_hosts):
    two_hosts.driver.set(2)
    program, _ = samples(ROOT / "README.md", "python")
    places = re.findall(r"'(host[ab])', \[(\d)\]", two_hosts.run(program, 6).output)
    assert sorted(places) == [(host, gpu) for host in ("hosta", "hostb") for gpu in "01"]


def test_the_readmes_plain_program(local):
    local.driver.set(2)
    local.write("app.py", samples(ROOT / "README.md", "python")[1])
    output = local.spawn(sys.executable, "app.py").wait(check=True).output
    gpus = re.findall(r"', \[(\d)\]", output)
    assert len(gpus) == 4 and set(gpus) == {"0", "1"}


def test_the_samples_in_docs(local):
    local.driver.set(2)
    (settings,) = (sample for page in PAGES for sample in samples(page, "toml"))
    local.write("charm-gpusched.toml", settings)
    code = [sample for page in PAGES for sample in samples(page, "python")]
    body = "\n".join(f"{sample}\nprint('sample ran')" for sample in code)
    top = "import numpy\nconfigs = [0.1, 0.2]\ndef train(rate): return rate"
    assert local.run(app(body, top), 3).output.count("sample ran") == len(code) > 5


def test_links():
    for page in ROOT / "README.md", *PAGES:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            linked = page.parent / target if target else page
            assert linked.exists(), f"{page.name} links to {target}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", linked.read_text().lower(), re.MULTILINE)
                assert anchor in [heading.replace(" ", "-") for heading in headings], anchor
