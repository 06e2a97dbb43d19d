#!/usr/bin/env bash
# Runs a command with a network and processes of its own. So Ray can contact nothing outside, and
# none of its processes outlives the tests. The shell stays, as the process that reaps orphans.
exec unshare --map-root-user --net --pid --fork --kill-child --mount-proc sh -c '
  ip link set lo up && mount -t sysfs sysfs /sys && HF_HUB_OFFLINE=1 "$@"; exit $?' sh "$@"
