import os

import pytest

from charm_gpusched import ConfigError, configure
from charm_gpusched.base.settings import loading as module
from charm_gpusched.base.settings.loading import load_settings


@pytest.fixture(autouse=True)
def clean_slate(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("CHARM_GPUSCHED_")]:
        monkeypatch.delenv(name)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setattr(module, "_configured", {})


def test_each_layer_beats_those_below_it(tmp_path, monkeypatch):
    user, project = tmp_path / "config/charm-gpusched/config.toml", tmp_path / "charm-gpusched.toml"
    user.parent.mkdir(parents=True)
    user.write_text("retries = 1\ntimeout = 1\nhost_cpus = 1\nidle_timeout = 1")
    project.write_text("retries = 2\ntimeout = 2\nhost_cpus = 2")
    monkeypatch.setenv("CHARM_GPUSCHED_RETRIES", "3")
    monkeypatch.setenv("CHARM_GPUSCHED_TIMEOUT", "3")
    configure(retries=4)
    settings, origins = load_settings()
    names = "idle_timeout", "host_cpus", "timeout", "retries", "host_timeout"
    assert [(getattr(settings, name), origins[name]) for name in names] == [
        (1, str(user)),
        (2, str(project)),
        (3, "CHARM_GPUSCHED_TIMEOUT"),
        (4, "configure()"),
        (60, "default"),
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_as_people_save_it(tmp_path, encoding):
    lines = [
        "# the lab's machine",
        'GPU-Policy = "No-Own-Process"',
        'min_free_percent = "80 %"',
        "require_gpus = True",
        'devices = ["hostA:0", 1]',
        'exclude_devices = "a: 1, b:2"',
        'host_memory = "8 gb"',
        'timeout = "2h"',
    ]
    (tmp_path / "charm-gpusched.toml").write_bytes("\r\n".join(lines).encode(encoding))
    found = load_settings()[0]
    assert (found.gpu_policy, found.min_free_percent) == ("no_own_process", 80)
    assert (found.devices, found.exclude_devices) == (("hostA:0", "1"), ("a:1", "b:2"))
    assert (found.require_gpus, found.host_memory, found.timeout) == (True, 8 << 30, 7200)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("retrys = 1", "'retrys' is not a setting. Did you mean 'retries'"),
        ('gpu_policy = "exclusiv"', "Did you mean 'exclusive'"),
        ("gpu_policy = exclusive", "not valid TOML"),
        ("min_free_percent = 0.9", "90 for 90%"),
        ("retries = -1", "zero or more"),
        ("datagram_size = 100", "512 to 9000 bytes"),
        ('srun_options = "srun -v"', "only options"),
        ('command_prefix = "enter \'image"', "cannot be split into words"),
        ("command_prefix = 3", "as on a command line"),
        ('python = " "', "name or path"),
        ('require_gpus = "maybe"', "true or false"),
    ],
)
def test_an_error_names_the_file_and_the_fix(tmp_path, line, words):
    (tmp_path / "charm-gpusched.toml").write_text(line)
    with pytest.raises(ConfigError, match=f"charm-gpusched.toml.*{words}"):
        load_settings()


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("devices = " + "[\n" * 5000 + "]\n" * 5000, "nested too deeply"),
        ("devices = " + "[" * 5000 + "]" * 5000, "line 1 has over 4,000 characters"),
        ("retries" + ".a" * 500 + " = 1", "'retries' is a table"),
        # From this depth, newer versions of tomli refuse the key themselves.
        ("retries" + ".a" * 1900 + " = 1", "'retries' is a table|nested too deeply"),
        ("retries = " + "9" * 5000, "line 1 has over 4,000 characters"),
        ("retries = " + "9" * 3000, "more than 64 bits"),
        (f"host_memory = '{'9' * 3000}s'", "not a size"),
        ("retries = 0x" + "f" * 3900, "more than 64 bits"),
        ("\n" + "a." * 30_000 + "a = 1", "line 2 has over 4,000 characters"),
        ("k" * 3000 + " = 1", "not a setting"),
        ("#\n" * 40_000, "longer than 64KiB"),
    ],
    ids=range(11),
)
def test_an_outsize_file_gets_a_short_refusal(tmp_path, text, words):
    (tmp_path / "charm-gpusched.toml").write_text(text)
    with pytest.raises(ConfigError, match=f"charm-gpusched.toml.*({words})") as caught:
        load_settings()
    assert len(str(caught.value)) < 1200


def test_a_command_is_a_line_or_a_list(tmp_path, monkeypatch):
    (tmp_path / "charm-gpusched.toml").write_text('command_prefix = ["enter", "my image"]')
    monkeypatch.setenv("CHARM_GPUSCHED_SRUN_OPTIONS", ' --comment="a b"  -v')
    found = load_settings()[0]
    assert (found.command_prefix, found.srun_options) == ("enter 'my image'", "'--comment=a b' -v")


def test_a_misspelt_variable(monkeypatch):
    monkeypatch.setenv("CHARM_GPUSCHED_DEVICE", "0")
    with pytest.raises(ConfigError, match=r"CHARM_GPUSCHED_DEVICE.*'devices'"):
        load_settings()
