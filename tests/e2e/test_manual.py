"""The manual's samples run, and its links lead somewhere."""

import re
import sys
from pathlib import Path

import pytest

from support.apps import app

ROOT = Path(__file__).parents[2]
PAGES = sorted((ROOT / "docs").glob("*.md"))


def samples(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def run_plain(machines, source):
    return machines.spawn(sys.executable, machines.write("plain.py", source)).wait(check=True)


def test_the_readmes_first_program_on_two_hosts_of_two_gpus(two_hosts):
    two_hosts.driver.set(2)
    program, _ = samples(ROOT / "README.md", "python")
    places = re.findall(r"'(host[ab])', \[(\d)\]", two_hosts.run(program, 6).output)
    assert sorted(places) == [(host, gpu) for host in ("hosta", "hostb") for gpu in "01"]


def test_the_readmes_plain_program(local):
    local.driver.set(2)
    _, program = samples(ROOT / "README.md", "python")
    assert "Pool(" in program
    assert re.search(r"[1-9]\d* tasks done, 0 failed", run_plain(local, program).output)


@pytest.mark.slow
def test_the_samples_in_docs(local):
    """Those that make a Pool are scripts. The others follow each other in one main()."""
    local.driver.set(2)
    (settings,) = (sample for page in PAGES for sample in samples(page, "toml"))
    local.write("charm-gpusched.toml", settings)
    code = [sample for page in PAGES for sample in samples(page, "python")]
    scripts = [sample for sample in code if "Pool(" in sample]
    parts = [sample for sample in code if sample not in scripts]
    body = "\n".join(f"{sample}\nprint('sample ran')" for sample in parts)
    top = "import numpy\nconfigs = [0.1, 0.2]\ndef train(rate): return rate"
    assert local.run(app(body, top), 3).output.count("sample ran") == len(parts) > 5
    assert scripts
    for sample in scripts:
        run_plain(local, f"from charm_gpusched import Pool, Resources, context\n{top}\n{sample}")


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
