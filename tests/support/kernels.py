"""A real Jupyter kernel on a test's machines, driven as a front end does."""

import os
import signal
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from jupyter_client import BlockingKernelClient
from jupyter_client.connect import write_connection_file


class Cell:
    """What the kernel has sent for one execution."""

    def __init__(self):
        self.text = ""
        self.displays = defaultdict(list)
        """Each version of each display, by its id."""
        self.result = self.error = None
        self.is_over = False


class Kernel:
    def __init__(self, machines):
        self._machines = machines
        self._sockets = tempfile.TemporaryDirectory()  # A socket's path must be short.
        file, address = str(machines.root / "kernel.json"), str(Path(self._sockets.name, "kernel"))
        write_connection_file(file, transport="ipc", ip=address, key=os.urandom(8).hex().encode())
        self.program = machines.spawn(sys.executable, "-m", "ipykernel_launcher", "-f", file)
        self._client = BlockingKernelClient(connection_file=file)
        self._client.load_connection_file()
        self._client.start_channels(hb=False)
        self._client.wait_for_ready(60)
        self._cells = defaultdict(Cell)
        self._owners = {}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._client.shutdown()
        self.program.wait()
        self._client.stop_channels()
        self._sockets.cleanup()

    def start(self, source):
        return self._cells[self._client.execute(source, stop_on_error=False)]

    def run(self, source):
        cell = self.start(source)
        self.read_until(lambda: cell.is_over)
        assert cell.error is None, cell.error
        return cell

    def interrupt(self):
        """Jupyter signals the kernel's whole process group."""
        self._machines.signal_group(self.program, signal.SIGINT)

    def read_until(self, condition):
        while not condition():
            message = self._client.get_iopub_msg(timeout=60)
            cell = self._cells[message["parent_header"].get("msg_id")]
            kind, content = message["msg_type"], message["content"]
            if kind == "stream":
                cell.text += content["text"]
            elif kind in ("display_data", "update_display_data"):
                name = content["transient"].get("display_id")
                self._owners.setdefault(name, cell).displays[name].append(content["data"])
            elif kind == "execute_result":
                cell.result = content["data"]
            elif kind == "error":
                cell.error = content
            elif kind == "status":
                cell.is_over = content["execution_state"] == "idle"
