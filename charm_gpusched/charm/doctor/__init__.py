"""The Charm4py program with which `doctor` tries the network, the GPUs and MPI."""
