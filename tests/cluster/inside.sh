#!/usr/bin/env bash
# Runs a command with a network and processes of its own. So Ray can contact nothing outside, and
# none of its processes outlives the tests. The shell stays, as the process that reaps orphans.
# Much of their time is spent waiting for deadlines, so two files run side by side.
RAY_AUTH_TOKEN=$(od -An -N16 -tx1 /dev/urandom | tr -d " ")
export RAY_AUTH_TOKEN HF_HUB_OFFLINE=1 PYTEST_ADDOPTS="-n 2 --dist loadfile ${PYTEST_ADDOPTS:-}"
exec unshare --map-root-user --net --pid --fork --kill-child --mount-proc sh -c '
  ip link set lo up && mount -t sysfs sysfs /sys && "$@"; exit $?' sh "$@"
