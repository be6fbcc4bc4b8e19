"""Lets commands such as `cancel` take an id such as q7, which stands for a run and a task."""

import argparse
import functools
from collections.abc import Callable

from ...base.errors import ControlError
from ...base.settings import checks
from .store import RUN_NAME, QueueStore, number_in, queue_folder


def take_queue_ids(parser: argparse.ArgumentParser) -> None:
    """Wrap the handler of a command whose arguments have `verb`, `run` and `task`."""
    parser.set_defaults(handler=functools.partial(_with_queue_id, parser.get_default("handler")))


def queue_number(args: argparse.Namespace) -> int | None:
    """Return the number of the queue's command that TASK names. In another run, q7 is a label."""
    return number_in(args.task or "") if args.run in (None, RUN_NAME) else None


def _with_queue_id(handler: Callable[[argparse.Namespace], int], args: argparse.Namespace) -> int:
    number = queue_number(args)
    if not number or not (folder := queue_folder()).exists():
        return handler(args)
    store = QueueStore(folder)
    if args.verb == "logs" and args.follow:
        store.wait_for(lambda: store.get(number).state not in ("new", "held"))
    answer = None
    with store.transaction():
        command = store.get(number)
        is_kept_back = command.state in ("new", "held", "stranded")
        if args.verb == "priority":  # It is stored in any case, so that it outlasts the server.
            store.update(number, priority=checks.priority(args.p, "priority"))
            answer = f"{command.id} has priority {args.p}."
        elif args.verb == "cancel" and is_kept_back:
            store.update(number, state="cancelled", reason="the task was cancelled")
            answer = f"Cancelled {command.id}."
    if answer and is_kept_back:
        print(answer)
        return 0
    if not command.task or (command.state != "submitted" and args.verb != "logs"):
        raise ControlError(f"{command.id} is {command.state}, and not running.")
    args.run, args.task = command.run, command.task
    return handler(args)
