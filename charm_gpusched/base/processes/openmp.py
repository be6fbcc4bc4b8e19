"""Names OpenMP's variables, for the code that surveys a host and the code that starts a runner."""

OPENMP_BINDING = "OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY"
"""The variables with which OpenMP ties a process's main thread to one CPU. Runners get none."""
