#!/usr/bin/env bash
# Runs a command with a network, mounts and processes of its own. So the cluster can contact nothing
# outside, and none of it outlives the tests. The shell stays, as the process that reaps orphans.
export HF_HUB_OFFLINE=1 KUBERNETES_TEST_NETWORK=own
exec unshare --map-root-user --net --pid --fork --kill-child --mount-proc sh -c '
  ip link set lo up && "$@"; exit $?' sh "$@"
