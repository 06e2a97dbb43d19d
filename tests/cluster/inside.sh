#!/usr/bin/env bash
# Runs a command with a network and processes of its own. So Ray can contact nothing outside, and
# none of its processes outlives the tests. The shell stays, as the process that reaps orphans.
RAY_AUTH_TOKEN=$(od -An -N16 -tx1 /dev/urandom | tr -d " ")
export RAY_AUTH_TOKEN HF_HUB_OFFLINE=1
exec unshare --map-root-user --net --pid --fork --kill-child --mount-proc sh -c '
  ip link set lo up && mount -t sysfs sysfs /sys && "$@"; exit $?' sh "$@"
