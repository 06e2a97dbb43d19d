#!/usr/bin/env bash
# Runs a command with a network of its own, as vLLM's data-parallel ranks listen on every address.
export HF_HUB_OFFLINE=1
exec unshare --map-root-user --net sh -c 'ip link set lo up && exec "$@"' sh "$@"
