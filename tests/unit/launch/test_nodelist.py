from pathlib import Path

import pytest

from charm_gpusched.base.errors import ConfigError
from charm_gpusched.launch.nodelist import Node, parse_nodelist, read_nodelist

GROUPS = """
++login nobody
group spare ++login ann
  host c
group main ++shell rsh
  host a ++login bob ++nice 5
  host b ++pathfix /home /users ++setup module load cuda
"""


@pytest.mark.parametrize(
    "text",
    [
        "a\nb",
        "host a\nhost b\n",
        "# ours\r\n\r\ngroup main\r\n\thost a  # fast\r\n  HOST b\r\n",
        "group gpus\nhost a ++cpus 3\nhost b cpus 2 ++speed 1.5",
        "a\na\nb\nA\n",
        "a slots=4 max-slots=8\nb:2",
        "a 4\nb 4",
        "a,b,\n",
    ],
)
def test_the_ways_that_people_list_two_hosts(text):
    assert parse_nodelist(text) == [Node("a"), Node("b")]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows(tmp_path, encoding):
    (tmp_path / "nodes").write_text("a\r\nb\r\n", encoding)
    assert read_nodelist(tmp_path / "nodes") == [Node("a"), Node("b")]


def test_options_come_from_the_file_the_group_and_the_host():
    a, b = parse_nodelist(GROUPS)
    assert a == Node("a", login="bob", shell="rsh", nice=5)
    assert (b.login, b.shell, b.setup) == ("nobody", "rsh", "module load cuda")
    assert (b.path("/home/me"), b.path("/opt/home")) == ("/users/me", "/opt/home")
    assert parse_nodelist(GROUPS, "spare") == [Node("c", login="ann")]
    assert parse_nodelist("ann@a") == [Node("a", login="ann")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# none\n", "names no host"),
        ("group x\nhost a\ngroup y\nhost b", "--nodegroup one of: x, y"),
        ("a\nhost", "line 2: 'host' needs a name"),
        ("a b", "one host on each line"),
        ("host a ++logn me", "Did you mean 'login'"),
        ("host a ++login", "lacks its value"),
        ("host a ++nice much", "not a value for nice"),
        ("gpu[01-04]", "scontrol show hostnames"),
        pytest.param("a" + " ++cpus 1" * 60, "over 100 words", id="words"),
        pytest.param("++pathfix a b\n" * 101, "line 101: .* at most 100", id="pathfixes"),
        ("-oProxyCommand=x", "not a host name"),
    ],
)
def test_a_bad_nodelist_is_explained(text, message):
    with pytest.raises(ConfigError, match=message):
        parse_nodelist(text)


@pytest.mark.parametrize(
    ("options", "node"),
    [
        ("++shell ssh -X", Node("a", shell="ssh")),
        ("++login ann ++shell ssh -X ++nice 5", Node("a", "ann", "ssh")),
        ('++shell "ssh -p 2222" ++login ann', Node("a", "ann", "ssh -p 2222")),
    ],
)
def test_a_shell_is_one_word_or_quoted_as_for_charmrun(options, node):
    assert parse_nodelist(f"group main {options}\nhost a") == [node]


def test_an_endless_file_is_refused():
    with pytest.raises(ConfigError, match="longer than 1MiB"):
        read_nodelist(Path("/dev/zero"))
