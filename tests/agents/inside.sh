#!/usr/bin/env bash
# Runs a command with a network that has only loopback, since the agents call their makers, and with
# processes of its own, so that nothing that an agent starts outlives the tests.
export PATH=$PATH:/usr/sbin HF_HUB_OFFLINE=1
exec unshare --map-root-user --net --pid --fork --kill-child --mount-proc sh -c '
  ip link set lo up && "$@"; exit $?' sh "$@"
