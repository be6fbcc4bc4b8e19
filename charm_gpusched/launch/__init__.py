"""Starting a program with the right PEs on every host.

charmrun cannot give hosts unequal numbers of PEs, throws away what a remote PE prints before
`charm.start`, and does not stop its PEs. So here it only connects them, as in its `++mpiexec`
mode, and one *starter* on each host does the rest:

    charm-gpusched run -+- charmrun
                        +- srun, ssh or nothing -- starter -+- PE 0
                                                            +- PE 1 ...

A starter reports its host's GPUs, starts as many PEs as it is told to, and leaves nothing
running once its standard input closes.
"""
