from charm_gpusched.base.model.cluster import CpuPlace
from charm_gpusched.hosts.cores import cpu_places


def test_sockets_and_hyperthreads_are_read_from_the_kernel(tmp_path):
    for cpu, socket, siblings in (0, 0, "0,128"), (128, 0, "0,128"), (3, 1, "2-3"):
        folder = tmp_path / f"cpu{cpu}" / "topology"
        folder.mkdir(parents=True)
        (folder / "physical_package_id").write_text(f"{socket}\n")
        (folder / "thread_siblings_list").write_text(f"{siblings}\n")
    expected = {0: CpuPlace(0, 0), 128: CpuPlace(0, 0), 3: CpuPlace(1, 2)}
    assert cpu_places([0, 3, 7, 128], tmp_path) == expected
