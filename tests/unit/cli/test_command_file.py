"""Files of commands as people write and save them. Their commands run in bash, without a pool."""

import itertools
import multiprocessing
import os
import subprocess
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest

from charm_gpusched.base.errors import ConfigError
from charm_gpusched.cli.exec import file_run, lines, shell
from charm_gpusched.cli.exec.refusals import LineChecker, is_plain_command
from charm_gpusched.cli.exec.script import EndOfScript, ScriptReader

SWEEP = """\
#!/bin/bash
# A sweep
OUT=runs

python train.py --name "é #1"  # the baseline
for rate in 0.1 0.2; do
  python train.py \\
    --rate $rate &
done
"""


@pytest.fixture(autouse=True)
def in_its_own_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def runner():
    """A process of its own, since a command's task reaps every child."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        yield executor


def read(content, start=None, wait=lambda: True):
    """Return the file's commands, or hand each to `start`."""
    Path("sweep.sh").write_bytes(content.encode() if isinstance(content, str) else content)
    found, checker = list(file_run._read("sweep.sh")), LineChecker()
    for line in found:
        checker.check(line)
    commands = []
    with ScriptReader("sweep.sh", start or commands.append, wait) as reader:
        try:
            for line in found:
                reader.read(line)
        except EndOfScript:
            pass
    return commands


def labels(content):
    return [command.label for command in read(content)]


def status_of(runner, content):
    (command,) = read(content)
    error = runner.submit(shell.command, "", command.script, None).exception(30)
    return error.returncode if error else 0


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r", " \t\n"])
def test_encodings_and_line_ends(encoding, line_end):
    commands = read(SWEEP.replace("\n", line_end).encode(encoding))
    assert [(command.line.number, command.label) for command in commands] == [
        (5, 'python train.py --name "é #1" # the baseline'),
        (7, "python train.py --rate $rate  # rate=0.1"),
        (7, "python train.py --rate $rate  # rate=0.2"),
    ]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("a\nb", ["a", "b"]),
        ("\ufeffa\n\ufeff# joined by cat\n\ufeffb\n", ["a", "b"]),
        ("a\\\nb\nc", ["ab", "c"]),
        ("a \\\\\nb", ["a \\\\", "b"]),
        ("a \\ # why\nb", ["a b"]),
        ("a \\   # why\nb=1", ["a b=1"]),
        ("a b\\ #c\nd", ["a b\\ #c", "d"]),
        ("a # in C:\\\nb # and |\nc", ["a # in C:\\", "b # and |", "c"]),
        ("a \\\n# --off \\\n--on\nb", ["a --on", "b"]),
        ("a \\\n# --off\nb", ["a", "b"]),
        ("for x in 1; do\n a \\\n # --off \\\n --on\ndone", ["a --on"]),
        ("a \\\n\nb \\", ["a", "b"]),
        ("cd x && # first\n\n# then\na |\nb\nc", ["cd x && a | b", "c"]),
        ("a & # it's slow\nb 'x\n y # z' &", ["a", "b 'x y # z'"]),
        ("a --name done <<< x # don't\nb $CUDA_VISIBLE_DEVICES # CUDA_VISIBLE_DEVICES=1", None),
        ("set -e; a\ncd x && a\nexport N=1; a\nN=1 a\nN=1;a\nsource x || a\necho '\x1b[0m'", None),
        ("a \\|\nb", ["a \\|", "b"]),
        ("a &\nb 2>&1 & # later\nc \\&", ["a", "b 2>&1", "c \\&"]),
        ("for x in 1 2; do a $x; done\ndo_it\n{ a; }\n( a )\na & b & wait", None),
        ("a | b | c\nd > e\nCUDA_VISIBLE_DEVICES= a\ncd x && a && cd ..\na || exit 1", None),
        ("a $((1 << 2))\na --x=[1,2] y={a:1} 'z=\u200b\u201c'\na $'it\\'s' `b`\na; echo $?", None),
        ("(\n cd x\n a\n) &\nb", ["( cd x a )", "b"]),
        ("python <<END\nkey: |\n  it's\nEND\nb", ["python <<END key: | it's END", "b"]),
        ("until a; do\n sleep 1\ndone", ["until a; do sleep 1 done"]),
        ("while [ ! -e x ]; do\n sleep 1\ndone", ["while [ ! -e x ]; do sleep 1 done"]),
        ("a\nexit 0\nb", ["a"]),
        ("for i in 1; do\n n=$((i*2)); a $n | ts\ndone", ["n=$((i*2)); a $n | ts  # i=1"]),
    ],
)
def test_where_a_command_ends(content, expected):
    assert labels(content) == (expected or content.split("\n"))


@pytest.mark.parametrize(
    "content",
    [
        "T=`echo 5`\nU=$(echo $T$T) V=(a 'b c')\nsay $T $U \"${V[1]}\"",
        "export A=1 B='x\ndeclare -- y'\nsh -c 'echo \"$A$B\"' >> $LOG\nunset A\nsay ${A-none}",
        "declare -A M=([a]=1)\ndeclare -i N=2\nN+=3\n((N++))\nlet N*=2\nsay ${M[a]} $N",
        "read -r A B <<< 'x y'\n: ${C:=3}\nprintf -v D %03d 7\nreadonly E=1\nsay $A $B $C $D $E",
        "mkdir -p a/b\ncd a || exit 1\npushd b >/dev/null\nsay $PWD\npopd >&2\nsay `pwd -P`",
        'cd "$(dirname "${BASH_SOURCE[0]}")"\nsay $0 ${BASH_SOURCE[0]}',
        "source env.sh\nsay $SOURCED\nturn_on\nprintenv ON >> $LOG\ngreet",
        'eval "$(echo export A=1)"\nprintenv A >> $LOG\nC="say hi"\neval $C',
        "ml() { export M=$1; }\nml cuda\nprintenv M >> $LOG",
        "conda() { export E=$2; }\nconda activate x && echo ok\nprintenv E >> $LOG",
        "set -a\nA=1\nset +a\nprintenv A >> $LOG\nset -- x 'y z'\nshift\nsay \"$1\"",
        "umask 027\nulimit -Sn 99\nshopt -s nullglob\nsay $(umask) $(ulimit -n) none*",
        "shopt -s expand_aliases\nalias s='say 1'\ns 2",
        "set -euo pipefail\nIFS=,\nA=a,b\n[ -z $LOG ] && A=c\nsay $A | cat\nsay x & wait",
        "run() {\n  say $1 $N\n}\nN=1\nrun a\nN=2\nrun b",
        "for a in 1 2 3\ndo\n  [ $a = 2 ] && continue\n  for ((b=0; b<2; b++)); do\n"
        "    n=$a$b  # both\n    say $n \\\n      on &\n    wait\n  done\ndone",
        "while read -r x; do\n  say $x\ndone < env.sh\n"
        "while ((i < 2)); do\n say $i\n ((i++))\ndone",
        "if [ -z $A ]; then\n A=1\nelif true; then A=2\nelse\n say no\nfi\n"
        "case $A in\n 1) say one;;\n *)\n say other\n ;;\nesac\nif [ $A = 1 ]; then say a\nfi",
        "for x in a b; do\n  cat >> $LOG <<END\n$x |\nEND\n  say $x; say again\ndone",
        "false; echo $? | cat >> $LOG\nmkdir d\ncd d && say $PWD 2>&1 | tee x && say $PWD",
    ],
)
def test_commands_see_what_they_would_in_the_script(runner, content, tmp_path):
    log = tmp_path / "log"
    Path("env.sh").write_text("SOURCED=1\nturn_on() { export ON=1; }\ngreet() { say hi; }\n")
    content = f"LOG={log}\nsay() {{ printf '<%s>' \"$@\" >> $LOG; }}\n{content}\n"
    read(content, lambda command: runner.submit(shell.command, "", command.script, None).result())
    ours = log.read_text()
    log.unlink()
    subprocess.run(["bash", "sweep.sh"], check=True)
    assert ours == log.read_text()


def test_a_line_that_sets_up_is_evaluated_once_and_only_after_the_wait_before_it():
    def wait():
        assert [command.label for command in started] == ["a $T", "b $T"]
        Path("best").write_text("b")
        return True

    started = []
    read("T=$(echo x >> count)\na $T\nb $T\nwait\nBEST=$(cat best)\nc $BEST", started.append, wait)
    assert Path("count").read_text() == "x\n"
    assert started[2].uses["$BEST"].endswith('BEST="b"')


def test_under_set_e_a_failure_before_wait_ends_the_file():
    assert len(read("a\nwait\nb", wait=lambda: False)) == 2
    with pytest.raises(ConfigError, match=r"Line 3 \(wait\) has ended the script with status 1"):
        read("set -e\na\nwait\nb", wait=lambda: False)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("a\nrm -rf $OUT\nb", "a [ rm ] b"),
        (
            "cp a b_$(date +%F)\necho x >> b\nc\necho y >> log\necho z | tee -a log",
            "[ cp ] [ echo ] c echo echo",
        ),
        (
            "cat > c.yaml <<END\nlr: 1\nEND\nprintf x > y\ngrep a *.log | sort",
            "[ cat ] [ printf ] [ grep ]",
        ),
        ("clean() { (cd x && rm y); }\nclean\n[ -d x ] && rm -r x", "[ clean ] [ [ ]"),
        (
            "rm x &\ncp x y && a\na > log\ncat x | a\necho x >&2\necho x > /dev/null",
            "rm cp a cat echo echo",
        ),
    ],
)
def test_a_line_that_only_handles_files_runs_alone(content, expected):
    events, brackets = [], itertools.cycle("[]")

    def wait():
        events.append(next(brackets))
        return True

    read(content, lambda command: events.append(command.label.split()[0]), wait)
    assert " ".join(events) == expected


def test_under_set_e_nothing_is_removed_after_a_failure():
    started = []
    with pytest.raises(
        ConfigError, match=r"Line 3 \(rm -r raw\) follows a command that has failed"
    ):
        read("set -e\na\nrm -r raw", started.append, lambda: False)
    assert len(started) == 1


def test_only_a_failure_to_prepare_the_first_command_ends_the_file():
    assert len(read("a\ncp x y\nb", wait=lambda: False)) == 3
    with pytest.raises(ConfigError, match=r"Line 1 \(rm -r out\) has failed"):
        read("rm -r out\na", wait=lambda: False)


@pytest.mark.parametrize(
    ("content", "status"),
    [
        ("sh -c 'exit 3' | tee log", 3),
        ("(cd . && sh -c 'kill -9 $$' 2>&1 | cat | tee log)", 137),
        ("sh -c 'exit 3' | yes | head -1", 3),
        ("run() { sh -c 'exit 3' | cat; }\nrun", 3),
        ("set -e\nrun() { sh -c 'exit 3'; echo over; }\nrun | cat", 3),
        ("yes | head -1", 0),
        ("set -eo pipefail\nyes 2>&1 | cat | head -1 && sh -c 'exit 4'", 4),
        ("run() { yes | head -1; }\nrun", 0),
        ("while :; do echo; done | head -1", 0),
        ("yes | sh -c 'kill -PIPE $$'", 141),
        ("false | cat || true", 0),
        ("sh -c 'exit 3' & sleep 0.1", 3),
        ("sh -c 'sleep 0.1; kill $$' & true", 143),
        ("sh -c 'exit 3' & true & wait; true", 3),
        ("(sh -c 'exit 3' & true & wait)", 3),
        ("sh -c 'exit 3' & a=$!; true & wait $a $!", 3),
        ("nohup sh -c 'exit 3' & echo $! > pid; disown", 3),
        ("sh -c 'sh -c \"sleep 0.1; exit 3\" &'", 3),
        ("setsid -f sh -c 'exit 3' >/dev/null 2>&1", 3),
        ("sleep 60 & true; kill $!", 0),
        ("sleep 0 & sleep 0 & wait", 0),
        ("cat none > x  # a chore", 1),
        ("[ -d none ] && rm -r none", 0),
        ("test -d none && echo found >> log", 0),
        ("[ -d . ] && rm -r none", 1),
        ("[ -d none ] && sh -c 'exit 3'", 1),
    ],
)
def test_a_failure_of_any_part_counts(runner, content, status):
    assert status_of(runner, content) == status


@pytest.mark.parametrize("form", ["{} & true", "setsid -f {} >&- 2>&-", "({} &)"])
def test_a_command_is_done_when_all_that_it_started_has_ended(runner, form):
    assert status_of(runner, form.format("sh -c 'sleep 0.2; touch late'")) == 0
    assert Path("late").exists()


def test_bytes_of_another_encoding_reach_the_shell_unchanged(runner):
    assert status_of(runner, b"# caf\xe9\nA=caf\xe9\ntouch $A\xe9\n") == 0
    assert os.path.exists(b"caf\xe9\xe9")


def test_secrets_stay_out_of_the_shells_arguments(runner):
    assert status_of(runner, "export KEY=hunter\ncat /proc/$$/cmdline > seen") == 0
    assert b"bash" in (seen := Path("seen").read_bytes()) and b"hunter" not in seen


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ("for x in 1 2; do\n  rm -r out/$x\n", r"Line 1 \(for x.*not a whole command"),
        ("a\npython -c 'b\nc\n", "Line 2.*matching"),
        ("python <<END\nb", "Line 1.*here-document"),
        ("a\ndone", "Line 2.*unexpected token"),
        ("a\ncd nowhere\nb", r"Line 2 \(cd nowhere\) has failed"),
        ("cd nowhere; A=1\nb", r"Line 1 \(cd nowhere; A=1\) has failed"),
        ("for x in 1; do\n  a\n  source none\ndone", "Line 3.*has failed"),
        ("no_such_manager=1\nmicromamba activate none\na", "Line 2.*has failed"),
        ("a\n[ -d data ] || { echo no; exit 2; }", "Line 2.*ended the script with status 2"),
        ("N=1; a\nb $N", r"Line 2.*\$N, which line 1"),
        ("i=0\nfor x in 1 2; do\n  a $i; i=$((i+1))\ndone", r"Line 3.*\$i, which line 3"),
        ("i=0\nfor x in 1 2; do\n  a $((i++))\ndone", r"Line 3.*\$i, which line 3"),
        ("G=$CUDA_VISIBLE_DEVICES\na $G", r"Line 2.*\$G"),
        ("python -m venv v && source v/bin/activate\na", "Line 1.*would not reach"),
        ("a\nif [ $? -ne 0 ]; then\n  b\nfi", r"Line 2.*\$\?"),
        ("a &\nPID=$!", r"Line 2.*\$!"),
        ("a &\nwait -n", "Line 2.*plain `wait`"),
        ("a &\nwait && b", "Line 2.*plain `wait`"),
        ("exec > log 2>&1\na", "Line 1.*redirect"),
        ("a\n  --rate 1", "Line 2.*backslash"),
        ("tmux new -d 'python a.py'", "Line 1.*server of tmux"),
        ("run() { nohup /usr/bin/sbatch a; }", "Line 1.*server of sbatch"),
        ("docker run -d a", "server of docker"),
        ("docker run --rm --gpus all --name x -itd a", "server of docker"),
        ("screen -dmS x a", "server of screen"),
        ("a ${N:=1}\na ${N:=2}\nb $N", r"Line 3.*\$N, which line 2"),
        ("ts -G 1 a", "server of ts"),
        ("git clone x && cd x\na", "Line 1.*`cd` would not reach"),
        ("for x in 1 2; do\n  s=$s,$x; a $s\ndone", r"Line 2.*\$s, which line 2"),
        ("CUDA_VISIBLE_DEVICES=$G a", "Line 1.*another GPU"),
        ("a\nexport CUDA_VISIBLE_DEVICES=1", "Line 2.*another GPU"),
        (
            "for g in 0 1; do\n  sh -c \"CUDA_VISIBLE_DEVICES='$g' a\" &\ndone",
            "Line 2.*another GPU",
        ),
        ("source gpus.sh\na", "Line 2.*another GPU"),
        ("a \x1b[31mb\x1b[0m", "colour code"),
        ("a \\\n --rate\u00a00.1", "Line 2.*no-break space"),
        ("\u00a0\u00a0a", "Line 1.*no-break space"),
        ("a \u2013rate 1", "Line 1.*en dash"),
        ("a \u201cb c\u201d", "Line 1.*quotation mark"),
        ("a\n\x1b\0", r"Line 2 \(\\x1b\\x00\) is not text"),
    ],
)
def test_what_would_run_wrongly_is_refused(content, complaint):
    Path("gpus.sh").write_text("export CUDA_VISIBLE_DEVICES=1")
    with pytest.raises(ConfigError, match=complaint):
        read(content)


@pytest.mark.parametrize(
    ("content", "count"),
    [
        ("OPTS=" + ",".join(f"a{n}=1" for n in range(50)) + " a", 1),
        ("a \\\n" + " --b \\\n" * 10_000 + "c", 1),
        ("a &&\n" * 10_000 + "b", 1),
        ("cat <<END\n" + 'a "b" c\n' * 10_000 + "END", 1),
        ("for x in 1; do\n" + '  a "${x}"\n' * 1000 + "done", 1000),
    ],
    ids=["pairs", "backslashes", "operators", "here-document", "loop"],
)
def test_a_long_command_is_checked_a_few_times_only(content, count, monkeypatch):
    asked, ask = [], lines._complaint_about
    monkeypatch.setattr(lines, "_complaint_about", lambda text: asked.append(1) or ask(text))
    assert len(read(content)) == count and len(asked) <= 2


def test_a_stream_gives_each_line_before_the_next_has_come_and_a_stray_quote_stays_in_its_line():
    rows = iter(["a \\", " b", 'c --name "d', "e", "f -c '", "g", "'", "cd 'x", "unread"])
    stream = lines.read_lines(rows, is_stream=True)
    whole, stray, plain, quoted, set_up = (next(stream) for _ in range(5))
    assert (whole.label, plain.label, quoted.label) == ("a b", "e", "f -c ' g '")
    assert "matching" in stray.syntax_error and is_plain_command(stray)
    assert "matching" in set_up.syntax_error and not is_plain_command(set_up)
    assert next(rows) == "unread"
