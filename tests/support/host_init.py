"""The first process of a test host, and the client by which other hosts log in to it.

    host_init.py serve SOCKET              collects orphans, and runs the commands of logins
    host_init.py login SOCKET COMMAND...   runs a command there, on the caller's three streams

No process can enter the PID namespace of another host, so it has to ask, as ssh asks sshd. When
the server's input closes it ends, and the kernel then kills everything else on the host.
"""

import contextlib
import os
import select
import signal
import socket
import sys

_HOST_HAS_GONE = 255  # As ssh has it.


def serve(name: str) -> None:
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with contextlib.suppress(FileNotFoundError):
        os.unlink(name)  # That of the host before it crashed.
    listener.bind(name)
    listener.listen(64)
    os.chdir("/")
    child_has_ended, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(wake)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    print("ready", flush=True)
    logins: dict[int, socket.socket] = {}
    while sys.stdin not in (
        ready := select.select([sys.stdin, listener, child_has_ended], [], [])[0]
    ):
        if listener in ready:
            client, _ = listener.accept()
            logins[_start_command(client)] = client
        if child_has_ended in ready:
            os.read(child_has_ended, 4096)
            _collect_children(logins)


def _start_command(client: socket.socket) -> int:
    if pid := os.fork():
        return pid
    try:
        request, streams, *_ = socket.recv_fds(client, 2**18, 3)
        os.setsid()
        for number, stream in enumerate(streams):
            os.dup2(stream, number)
            os.close(stream)
        for number in signal.SIGINT, signal.SIGQUIT, signal.SIGPIPE, signal.SIGXFSZ:
            signal.signal(number, signal.SIG_DFL)
        words = request.split(b"\0")
        os.execvp(words[0], words)
    finally:
        os._exit(127)


def _collect_children(logins: dict[int, socket.socket]) -> None:
    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if client := logins.pop(ended[0], None):
                code = os.waitstatus_to_exitcode(ended[1])
                with client, contextlib.suppress(OSError):
                    client.send(bytes([code if code >= 0 else 128 - code]))


def login(name: str, command: list[str]) -> int:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as server:
        server.connect(name)
        socket.send_fds(server, [b"\0".join(map(os.fsencode, command))], [0, 1, 2])
        with contextlib.suppress(ConnectionError):
            if code := server.recv(1):
                return code[0]
    return _HOST_HAS_GONE


if __name__ == "__main__":
    role, path, *command = sys.argv[1:]
    folder, name = os.path.split(path)
    os.chdir(folder)  # A socket's whole path may be too long.
    sys.exit(serve(name) if role == "serve" else login(name, command))
