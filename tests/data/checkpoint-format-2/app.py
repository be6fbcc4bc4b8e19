"""A call whose tasks read a field, a variable and a file, and write to a memmap.

With MODEL=small and the argument w+, this left `saved` and `rows.dat` under Python 3.11. Any edit
of `train` changes its fingerprint. Each task that runs adds a line to the file `ran`.
"""

import os
import sys
import time
from argparse import Namespace
from pathlib import Path

import numpy as np

from charm_gpusched import Pool

ARGS = Namespace(epochs=2, started=time.time())


def train(row):
    with open("ran", "a") as log:
        print("ran", file=log)
    ROWS[row] = ARGS.epochs * int(Path("rate.txt").read_text())
    return os.environ["MODEL"], row


if __name__ == "__main__":
    ROWS = np.memmap("rows.dat", "<i4", sys.argv[1], shape=2)
    with Pool(1) as pool:
        assert pool.map(train, range(2), checkpoint="saved") == [("small", 0), ("small", 1)]
    assert ROWS.tolist() == [4, 4]
    print("all is right")
