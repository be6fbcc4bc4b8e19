"""Real PyTorch in tasks: its cap in a share of a GPU, and torch.distributed across two hosts."""

import json
import re
from importlib.util import find_spec

from support.apps import script, shown
from support.conditions import require

ALL_REDUCE = """
    import json

    from charm4py import charm

    from charm_gpusched import PlacementGroup, Resources, context, pool
    from support.cases import meet


    def all_reduce(scale):
        import torch
        import torch.distributed as distributed

        distributed.init_process_group("gloo")
        rank = distributed.get_rank()
        assert (rank, distributed.get_world_size()) == (context().rank, 2)
        meet("joined", f"{scale}-{rank}", 4)  # Both groups are alive at once.
        total = torch.tensor(scale * (rank + 1))
        distributed.all_reduce(total)
        distributed.destroy_process_group()
        return context().host, total.item()


    def main(args):
        pair = PlacementGroup([Resources(gpus=1)] * 2, strategy="STRICT_SPREAD")
        print("sums", json.dumps(pool.map(all_reduce, [1, 100], resources=pair, retries=0)))
        charm.exit()


    charm.start(main)
"""


def test_two_groups_all_reduce_across_hosts_at_once(two_hosts):
    require(find_spec("torch"), "this test needs torch")
    two_hosts.driver.set(2)
    output = two_hosts.run(ALL_REDUCE, pes=6, timeout=240).output

    groups = json.loads(re.search(r"^sums (.*)", output, re.MULTILINE)[1])
    assert [dict(ranks) for ranks in groups] == [
        {"hosta": 3, "hostb": 3},
        {"hosta": 300, "hostb": 300},
    ]


IMPORTS_IN_THE_TASK = """
    from charm_gpusched.base.program.interpreter import after_import

    def caps(_):
        asked = []

        def pretend_to_have_a_gpu(cuda):  # The CPU build has none.
            cuda.is_available = lambda: True
            cuda.set_per_process_memory_fraction = asked.append

        assert "torch" not in sys.modules
        after_import("torch.cuda", pretend_to_have_a_gpu)
        import torch

        return asked
"""


def test_a_share_caps_pytorch_that_only_the_task_imports(local):
    require(find_spec("torch"), "this test needs torch")
    local.driver.set(1)
    body = "for gpus in 0.25, 1: show(pool.apply(caps, [0], resources=Resources(gpus=gpus)))"
    program = local.start_plain(script(body, IMPORTS_IN_THE_TASK)).wait(120, check=True)
    assert shown(program) == [[0.25], []]
