"""The other tests trust the fake driver and the test hosts to behave like this."""

import json
import runpy

from support.driver import GIB, GPU_IS_LOST, FakeGpu, FakeSlice
from support.machines import TESTS


def test_the_files_that_are_named_as_quick_exist():
    quick = runpy.run_path(TESTS / "conftest.py")["QUICK_FILES"]
    assert quick <= {path.name for path in (TESTS / "e2e").iterdir()}


def evaluate(machines, source, **options):
    machines.write("probe.py", source)
    return json.loads(machines.spawn("python", "probe.py", **options).wait(check=True).output)


def test_memory_is_held_only_while_its_process_lives(local):
    local.driver.set([FakeGpu(), FakeGpu(reserved=GIB, processes={1: None})])
    source = """
        import json, multiprocessing, pynvml
        from support import fake_cuda

        def read():
            processes = pynvml.nvmlDeviceGetComputeRunningProcesses(gpu)
            return pynvml.nvmlDeviceGetMemoryInfo(gpu).free, [p.usedGpuMemory for p in processes]

        pynvml.nvmlInit()
        gpu = pynvml.nvmlDeviceGetHandleByIndex(1)
        with multiprocessing.Pool(1) as child:
            child.apply(fake_cuda.allocate, [2**31])
            during = read()
        print(json.dumps([during, read()]))
    """
    readings = evaluate(local, source, env={"CUDA_VISIBLE_DEVICES": "1"})
    assert readings == [[13 * GIB, [None, 2 * GIB]], [15 * GIB, [None]]]


def test_a_cgroup_renumbers_gpus_for_nvml_and_cuda(local):
    local.driver.set([FakeGpu(), FakeGpu(slices=[FakeSlice(), FakeSlice()]), FakeGpu()])
    source = """
        import json, pynvml
        from support import fake_cuda

        pynvml.nvmlInit()
        piece = pynvml.nvmlDeviceGetMigDeviceHandleByIndex(pynvml.nvmlDeviceGetHandleByIndex(0), 1)
        count = pynvml.nvmlDeviceGetCount()
        print(json.dumps([count, pynvml.nvmlDeviceGetUUID(piece), *fake_cuda.visible_uuids()]))
    """
    _, split, last = local.driver.gpus()
    seen = evaluate(local, source, env={"FAKE_GPU_CGROUP": "1,2", "CUDA_VISIBLE_DEVICES": "1"})
    assert seen == [2, split.slices[1].uuid, last.uuid]


def test_a_gpu_can_be_lost_after_its_handle_was_taken(local):
    local.driver.set(1)
    source = """
        import time, pynvml
        pynvml.nvmlInit()
        gpu = pynvml.nvmlDeviceGetHandleByIndex(0)
        while True:
            print(pynvml.nvmlDeviceGetName(gpu), flush=True)
            time.sleep(0.05)
    """
    program = local.spawn("python", local.write("watch.py", source))
    program.wait_for_output("Fake GPU")
    local.driver.update(0, error=GPU_IS_LOST)
    assert "NVMLError_GpuIsLost" in program.wait().output


def test_charmrun_reaches_both_hosts_and_loses_variables_on_the_way(two_hosts):
    two_hosts.driver.set(1)
    source = """
        import os, socket
        from charm4py import Chare, Group, charm
        from support import fake_cuda

        class Reporter(Chare):
            def report(self):
                return socket.gethostname(), fake_cuda.visible_uuids(), os.getenv("LOST")

        def main(args):
            print(Group(Reporter).report(ret=True).get())
            charm.exit()

        charm.start(main)
    """
    expected = [(host, [two_hosts.driver.gpus(host)[0].uuid], None) for host in two_hosts.hosts]
    assert str(expected) in two_hosts.run(source, pes=2, env={"LOST": "1"}).output
    two_hosts.wait_until_no_process_is_left()


def test_a_cut_link_drops_packets_until_it_is_restored(two_hosts):
    source = """
        import json, socket
        try:
            socket.create_connection(("hostb", 9), timeout=2)
        except OSError as error:
            print(json.dumps(isinstance(error, ConnectionRefusedError)))
    """
    two_hosts.network.cut()
    assert not evaluate(two_hosts, source)
    two_hosts.network.restore()
    assert evaluate(two_hosts, source)
