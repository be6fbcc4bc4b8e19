"""The commands that look at a run and steer it: status, logs, drain, cancel and others."""

import argparse
import json
import shlex
import sys
import time

from rich.console import Console

from ..base.errors import ControlError
from ..base.text import printable
from ..runs.records.control import connect
from ..runs.records.lookup import find_run, is_run_name
from ..runs.views import status_view
from ..runs.views.log_view import print_log
from .queue.ids import take_queue_ids

_REFRESH_SECONDS = 1.0
_TASK_HELP = "its id, such as 1.3, or words of its label"
_GPU_HELP = "host:index, a UUID, a bare index on one host, or a host's name for all its GPUs"


def add_commands(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    def add(name: str, purpose: str) -> argparse.ArgumentParser:
        parser = subparsers.add_parser(name, help=purpose, description=purpose)
        parser.add_argument("--run", metavar="RUN", help="which run: its id, name or SLURM job")
        parser.set_defaults(verb=name)
        return parser

    status = add("status", "show what each GPU of a run is doing")
    status.add_argument("task", nargs="?", metavar="TASK", help=f"only this task: {_TASK_HELP}")
    status.add_argument("--json", action="store_true", help="print JSON, for scripts")
    status.add_argument("--watch", action="store_true", help="refresh until the run is over")
    status.set_defaults(handler=_status)

    logs = add("logs", "print what one task has printed, in each attempt")
    logs.add_argument("task", metavar="TASK", help=_TASK_HELP)
    logs.add_argument("-f", "--follow", action="store_true", help="go on until the task ends")
    logs.set_defaults(handler=_logs)

    stack = add("stack", "print where in its code a running task is")
    stack.add_argument("task", metavar="TASK", help=_TASK_HELP)
    stack.set_defaults(handler=_stack)

    drain = add("drain", "empty a GPU and keep it empty")
    drain.add_argument("gpu", metavar="GPU", help=_GPU_HELP)
    drain.add_argument("--graceful", action="store_true", help="let its tasks finish first")
    drain.set_defaults(handler=lambda args: _say(connect(args.run).drain(args.gpu, args.graceful)))

    resume = add("resume", "let a drained or quarantined GPU take tasks again")
    or_jobs = "; or `allocations`, to ask SLURM for jobs again"
    resume.add_argument("gpu", metavar="GPU", help=_GPU_HELP + or_jobs)
    resume.set_defaults(handler=lambda args: _say(connect(args.run).resume(args.gpu)))

    cancel = add("cancel", "end one task")
    cancel.add_argument("task", metavar="TASK", help=_TASK_HELP)
    cancel.set_defaults(handler=lambda args: _say(connect(args.run).cancel(args.task)))

    priority = add("priority", "move a waiting task ahead of others, or behind them")
    priority.add_argument("task", metavar="TASK", help=_TASK_HELP)
    priority.add_argument("p", metavar="P", type=int, help="higher goes first, and 0 is usual")
    priority.set_defaults(handler=lambda args: _say(connect(args.run).priority(args.task, args.p)))

    for parser in status, logs, stack, cancel, priority:
        take_queue_ids(parser)


def _say(answer: str) -> int:
    print(printable(answer))
    return 0


def _stack(args: argparse.Namespace) -> int:
    for line in connect(args.run).stack(args.task).split("\n"):
        print(printable(line))
    return 0


def _logs(args: argparse.Namespace) -> int:
    print_log(find_run(args.run), args.task, args.follow)
    return 0


def _status(args: argparse.Namespace) -> int:
    connection = connect(args.run)
    console = Console(width=None if sys.stdout.isatty() else 200, highlight=False)
    status = connection.status()
    if args.task and not status_view.rows_for(status, args.task) and is_run_name(args.task):
        raise ControlError(
            f"{args.task!r} names a run, and no running task. "
            f"Use: charm-gpusched status --run {printable(shlex.quote(args.task))}"
        )
    while True:
        if args.json:
            shown = status_view.find_task(status, args.task) if args.task else status
            print(json.dumps(shown, indent=None if args.watch else 2), flush=True)
        else:
            view = status_view.render(status, args.task)
            with console:  # One write, so that a refresh does not flicker.
                if args.watch:
                    console.clear()
                console.print(view)
        if not args.watch or status["state"] != "running":
            return 0
        try:
            time.sleep(_REFRESH_SECONDS)
        except KeyboardInterrupt:
            return 0
        status = connection.status()
        if args.task and not status_view.rows_for(status, args.task):
            return 0
