from itertools import zip_longest

import pytest

from charm_gpusched.base.errors import ConfigError
from charm_gpusched.base.model.cluster import Gpu, Survey
from charm_gpusched.base.settings.fields import Settings
from charm_gpusched.charm.doctor.probes import compare_with_cuda
from charm_gpusched.cli.run import _as_ranges
from charm_gpusched.launch import charmrun, messages
from charm_gpusched.launch.layout import lay_out
from charm_gpusched.launch.nodelist import Node
from charm_gpusched.launch.outcome import how_to_resume
from charm_gpusched.launch.request import HostChoice, LaunchRequest
from charm_gpusched.launch.routes import LaunchSite, choose_routes
from charm_gpusched.launch.slurm import allocation, steps

SALLOC = {"SLURM_JOB_ID": "5", "SLURM_JOB_NUM_NODES": "2", "PATH": "/nowhere"}
SBATCH = {**SALLOC, "SLURMD_NODENAME": "a"}


def host(name, gpus=0, cores=64, environment=None):
    cards = tuple(Gpu(index, f"GPU-{name}{index}") for index in range(gpus))
    survey = Survey(0, name, cards, None, environment or {}, frozenset(range(cores)), cores)
    return messages.Hello(survey, {})


def test_each_host_gets_a_pe_for_each_gpu_and_one_more():
    layout = lay_out(
        LaunchRequest(Settings(), HostChoice()), [host("a", 3), host("b"), host("c", 1)]
    )
    cluster, notices = layout.preview()
    assert layout.pes == {"a": range(4), "b": range(4, 6), "c": range(6, 8)}
    assert [device.id for device in cluster.devices] == ["a:0", "a:1", "a:2", "c:0"]
    assert notices == []


@pytest.mark.parametrize(
    ("hello", "asked", "workers"),
    [
        (host("a", cores=1), None, 1),
        (host("a"), None, 8),
        (host("a"), 20, 20),
        (host("a", environment=SBATCH), None, 64),
    ],
)
def test_cpu_workers_take_a_whole_machine_only_if_it_was_given(hello, asked, workers):
    request = LaunchRequest(Settings(), HostChoice(cpu_workers=asked))
    assert lay_out(request, [hello]).total == workers + 1


@pytest.mark.parametrize(
    ("environment", "nodes"),
    [
        ({}, 0),
        (SBATCH, 2),
        ({**SBATCH, "SLURM_JOB_NUM_NODES": "1"}, 0),
        ({**SBATCH, "SLURM_JOB_NUM_NODES": "1", "SLURM_OOM_KILL_STEP": "1"}, 1),
        ({**SALLOC, "SLURM_JOB_NUM_NODES": "1"}, 1),
        ({**SBATCH, "SLURM_STEP_ID": "4294967290"}, 2),
        ({**SBATCH, "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "1"}, 0),
        ({**SBATCH, "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "2", "SLURM_PTY_PORT": "9"}, 2),
    ],
)
def test_when_srun_is_needed(environment, nodes):
    assert steps.nodes_to_reach(environment) == nodes


def test_gpu_counts_are_read_from_scontrol():
    details = """JobId=5 JobName=Nodes=x
       NumNodes=5 JOB_GRES=gpu:9
         Nodes=n[1-2] CPU_IDs=0-3 Mem=0 GRES=gpu:2(IDX:0-1)
         Nodes=n3 CPU_IDs=0 Mem=0 GRES=gpu:2080:1(IDX:0),gpu:1g.5gb:12(IDX:1-12),nic:1
         Nodes=n4 CPU_IDs=0 Mem=0 GRES=
    """
    assert allocation.gpus_by_hostlist(details) == {"n[1-2]": 2, "n3": 13, "n4": 0}


@pytest.mark.parametrize(
    ("environment", "nodes", "message"),
    [
        (SBATCH, [Node("b")], "Leave --nodelist out"),
        ({**SBATCH, "SLURM_HET_SIZE": "2"}, [], "#SBATCH --gpus=3"),
    ],
)
def test_a_job_that_cannot_work_is_refused(environment, nodes, message):
    with pytest.raises(ConfigError, match=message):
        choose_routes(LaunchSite("a", "/work", "python", environment), nodes, Settings(), print)


def test_without_scontrol_the_step_inherits_the_request_with_a_warning():
    site, warnings = LaunchSite("a", "/work", "python", SBATCH), []
    (route,) = choose_routes(site, [], Settings(), warnings.append)
    (warning,) = warnings
    assert route.host_count == 2 and not any("gpu" in word for word in route.command[:12])
    assert "may get only some" in warning and "#SBATCH --gpus-per-node=" in warning


def test_one_process_that_runs_out_of_memory_does_not_end_the_step():
    site = LaunchSite("a", "/work", "python", {**SBATCH, "SLURM_OOM_KILL_STEP": "1"})
    (route,) = choose_routes(site, [], Settings(), print)
    assert route.environment["SLURM_OOM_KILL_STEP"] == "0"


def test_an_array_elements_record_is_told_from_its_siblings():
    details = "JobId=51 ArrayJobId=5\n   x\n\nJobId=5 ArrayJobId=5\n   y\n"
    assert allocation.job_record(details, "5") == "JobId=5 ArrayJobId=5\n   y\n"


@pytest.mark.parametrize("line", ["gres:gpu:2,gres:nic:1", "gres/nic=1,gres/gpu:a100:2"])
def test_other_generic_resources_in_old_and_new_spelling(line):
    assert allocation.other_gres(f"JobId=5\n   TresPerNode={line}\n") == ("nic:1",)


def test_the_command_prefix_and_python_hold_on_every_route():
    settings = Settings(command_prefix="enter 'my image; id'", python="/in/python")
    origin = LaunchSite("a", "/w", "py", {})
    here, there = choose_routes(origin, [Node("a"), Node("b")], settings, print)
    assert here.command[:3] == ["enter", "my image; id", "/in/python"]
    assert "exec enter 'my image; id' /in/python -c" in there.script


@pytest.mark.parametrize(
    ("size", "hosts", "words"),
    [(None, 1, []), (None, 2, ["1400", "64"]), (9000, 2, ["9000", "8"]), (512, 1, ["512", "128"])],
)
def test_datagrams_and_a_window_that_charm_accepts(size, hosts, words):
    assert charmrun.network_options(size, hosts)[1::2] == words


@pytest.mark.parametrize(
    ("folders", "advice"),
    [
        (["/c", "/c"], "To resume from /c, run the same command again."),
        (
            ["/\x1b", None],
            r"from /\x1b, run the same command again. Calls without checkpoint= start over.",
        ),
        ([None], "only in calls that have checkpoint=DIRECTORY."),
    ],
)
def test_how_to_resume(folders, advice):
    assert how_to_resume(folders).endswith(advice)


def test_ssh_carries_secrets_off_the_command_line_and_no_login_of_ours():
    environment = {"TOKEN": "secret", "HOME": "/home/a", "ROCR_VISIBLE_DEVICES": "1", "f%%": ""}
    here, there = choose_routes(
        LaunchSite("a.lab", "/w", "py", environment), [Node("a"), Node("b")], Settings(), print
    )
    assert here.command[0] == "py" and there.command[:2] == ["ssh", "b"]
    assert [line for line in there.script.splitlines() if "export" in line] == [
        "export TOKEN=secret"
    ]
    assert "secret" not in str(there.command)


@pytest.mark.parametrize(
    ("addresses", "message"),
    [
        (["10.0.0.1", "127.0.1.1"], "b at 127.0.1.1, where no other host"),
        (["0.0.0.0", "10.0.0.1"], "a at 0.0.0.0, where no other host"),
        (["10.0.0.1", "10.0.0.1"], "as it would for another host"),
    ],
)
def test_addresses_that_would_hang_the_pes_are_refused(addresses, message):
    announced = {pe: (address, 5000) for pe, address in enumerate(addresses)}
    with pytest.raises(ConfigError, match=message):
        charmrun.node_table({"a": range(1), "b": range(1, 2)}, announced)


def test_frames_are_taken_only_when_they_are_whole():
    stream, received, taken = charmrun.frame("print", "é") + charmrun.frame("ping"), bytearray(), []
    for byte in stream:
        received.append(byte)
        taken += charmrun.take_frames(received)
    assert taken == [("print", "é\0".encode()), ("ping", b"\0")] and not received


def test_messages_survive_mixing_by_srun_and_a_talkative_login(monkeypatch):
    sent = [
        messages.PeOutput(1, bytes(range(256)) * 20),
        messages.PeOutput(2, b"x" * 9000),
    ]
    by_sender = []
    for sender, message in zip((b"a", b"b"), sent, strict=True):
        monkeypatch.setattr(messages, "_SENDER", sender)
        by_sender.append(messages.encode(message).splitlines(True))
    pairs = zip_longest(*by_sender, fillvalue=b"\n")
    lines = [line for pair in pairs for line in pair]
    assert max(map(len, lines)) < 1024
    stream, decoder = b"Welcome!\nNo newline" + b"".join(lines), messages.MessageDecoder()
    assert [m for at in range(0, len(stream), 7) for m in decoder.feed(stream[at : at + 7])] == sent


@pytest.mark.parametrize(
    ("seen", "verdict"),
    [(["1"], "ok"), (["2"], "FAIL"), (["1", "2"], "FAIL"), ([], "FAIL")],
)
def test_doctor_wants_exactly_the_assigned_gpu(seen, verdict):
    finding = compare_with_cuda("a:0", "GPU-1", seen)
    assert (finding.verdict, bool(finding.fix)) == (verdict, verdict == "FAIL")


def test_cores_are_written_as_ranges():
    assert _as_ranges([0, 1, 2, 5, 7, 8]) == "0-2,5,7-8"
