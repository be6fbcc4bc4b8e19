"""Declares `add`, `queue` and `wait`, and decides whether they mean the queue or another run."""

import argparse

from ...base.errors import ConfigError
from ...base.settings import checks
from ...runs.records.lookup import find_run
from ..exec.command import add_options_of_a_command, options_of_a_command
from . import adding, listing, waiting
from .ids import queue_number
from .store import RUN_NAME, QueueStore, queue_folder

_STORED_OPTIONS = "gpus", "gpu_memory", "cpus", "memory", "timeout", "retries"


def add_commands(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    purpose = "add a command to your queue on this host, and print its id"
    usage = "%(prog)s [options] -- COMMAND ..."
    add = subparsers.add_parser("add", help=purpose, description=purpose, usage=usage)
    add_options_of_a_command(add)
    add.add_argument("--priority", metavar="P", type=int, default=0, help="higher goes first")
    add.add_argument(
        "--after", metavar="ID", action="append", default=[], help="run only once this succeeds"
    )
    add.add_argument("words", nargs=argparse.REMAINDER, metavar="COMMAND ...")
    add.set_defaults(handler=_add)

    purpose = "list what has ended, runs and waits, in your queue or in any run"
    queue = subparsers.add_parser("queue", help=purpose, description=purpose)
    queue.add_argument("--all", action="store_true", help="with all that has ended")
    one = queue.add_mutually_exclusive_group().add_argument
    one("--run", metavar="ID", help="list this run")
    one("--resume", action="store_true", help="take up what was unfinished when the queue stopped")
    one("--stop", action="store_true", help="end the queue now, and keep what is unfinished")
    queue.set_defaults(handler=_queue)

    purpose = "wait for a task, or for all, and exit with its status"
    wait = subparsers.add_parser("wait", help=purpose, description=purpose)
    wait.add_argument("task", nargs="?", metavar="TASK", help="its id, or words of its label")
    wait.add_argument("--run", metavar="ID", help="wait in this run")
    wait.set_defaults(handler=_wait)


def _add(args: argparse.Namespace) -> int:
    words = args.words[1:] if args.words[:1] == ["--"] else args.words
    if not words:
        raise ConfigError("Name the command after the options, as in: add -- python train.py")
    options = {name: getattr(args, name) for name in _STORED_OPTIONS}
    options_of_a_command(options)
    checks.optional(checks.positive)(args.timeout, "timeout")
    checks.optional(checks.count)(args.retries, "retries")
    print(adding.add(words, checks.priority(args.priority, "priority"), args.after, options))
    return 0


def _queue(args: argparse.Namespace) -> int:
    if args.resume or args.stop:
        print((adding.resume if args.resume else adding.stop)(QueueStore(queue_folder())))
    elif store := _queue_if_meant(args):
        listing.list_queue(store, args.all)
    else:
        listing.list_run(find_run(args.run), args.all)
    return 0


def _wait(args: argparse.Namespace) -> int:
    if number := queue_number(args):
        return waiting.wait_for_command(QueueStore(queue_folder()), number)
    if args.task:
        return waiting.wait_for_task(find_run(args.run), args.task)
    store = _queue_if_meant(args)
    return waiting.wait_for_queue(store) if store else waiting.wait_for_run(find_run(args.run))


def _queue_if_meant(args: argparse.Namespace) -> QueueStore | None:
    """Return the queue, unless it is over and another run has been started since, or is live."""
    if args.run not in (None, RUN_NAME) or not (folder := queue_folder()).exists():
        return None
    store = QueueStore(folder)
    with store.transaction():
        if store.has_server() or store.select("state = 'stranded' LIMIT 1"):
            return store
        (own,) = store.execute("SELECT run FROM server").fetchone()
    return store if args.run or not own or find_run(None).id == own else None
