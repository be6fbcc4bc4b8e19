#!/bin/bash
# Hosts without SLURM, over ssh. Each must log you in without a password, and see this directory
# and this Python at the same paths. The file "nodes", or $NODELIST, has one host name a line.
#   bash ssh_nodelist.sh app.py [args]

# The program and its arguments are this script's. Start it with its Python environment active.
[ $# -gt 0 ] || set -- app.py

export CHARM_GPUSCHED_REQUIRE_GPUS=true
# CUDA_VISIBLE_DEVICES holds for this host alone. To spare GPUs on others:
# export CHARM_GPUSCHED_EXCLUDE_DEVICES=hostb:0
exec charm-gpusched run --nodelist "${NODELIST:-nodes}" "$@"
