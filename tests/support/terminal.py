"""A command on a terminal of its own, with a user at the keyboard."""

import os
import pty
import select

from .conditions import wait_until


class Terminal:
    def __init__(self, machines, *command, **variables):
        self._side, other_side = pty.openpty()
        self.process = machines.popen(
            machines.hosts[0],
            ["setsid", "--ctty", "env", "-C", machines.directory, *command],
            stdin=other_side,
            stdout=other_side,
            stderr=other_side,
            env=machines.environment | variables,
        )
        self._other_side = other_side  # Kept open, so that the last output stays readable.
        self.screen, self._seen = "", 0

    def expect(self, text):
        def has_come():
            while select.select([self._side], [], [], 0)[0]:
                self.screen += os.read(self._side, 4096).decode(errors="replace")
            return text in self.screen[self._seen :]

        wait_until(has_come, explain=lambda: self.screen)
        self._seen = self.screen.index(text, self._seen) + len(text)

    def answer(self, prompt, keys):
        self.expect(prompt)
        self.type(keys)

    def type(self, keys):
        os.write(self._side, keys.encode())

    def close(self):
        os.close(self._side)
        os.close(self._other_side)
