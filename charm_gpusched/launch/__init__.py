"""Starts a program with the right PEs on every host. Begin reading at sequence.py.

charmrun cannot give hosts unequal numbers of PEs, does not stop its PEs, ends the job when one
dies, and takes whoever connects to its port for one. So it is not used here. One *starter* on each
host starts the PEs, and passes what they would tell charmrun on to the launcher, without any port:

    launcher -- srun, ssh or nothing -- starter -+- socket pair -- PE 0
                                                 +- socket pair -- PE 1 ...

The *launcher* is `charm-gpusched run` itself, or a process that a plain `Pool` starts.
"""
