"""Starts a program with the right PEs on every host. Begin reading at sequence.py.

charmrun cannot give hosts unequal numbers of PEs, throws away what a remote PE prints before
`charm.start`, and does not stop its PEs. So here it only connects them, as in its `++mpiexec`
mode, and one *starter* on each host does the rest:

    launcher -+- charmrun, which the PEs reach through the launcher's relay
              +- srun, ssh or nothing -- starter -+- PE 0
                                                  +- PE 1 ...

The *launcher* is `charm-gpusched run` itself, or a process that a plain `Pool` starts.
"""
