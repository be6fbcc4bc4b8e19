"""torch.distributed across the two test hosts, with nothing but the variables of the pool."""

import json
import re
from importlib.util import find_spec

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
