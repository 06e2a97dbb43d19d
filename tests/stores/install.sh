#!/usr/bin/env bash
# Installs Redis from conda-forge in the folder $1, unless it or Valkey is on the path.
# Vineyard's server comes with its Python package.
set -euo pipefail
if [ -x "$1/bin/redis-server" ] || command -v redis-server valkey-server >/dev/null; then
  exit
fi
if ! command -v micromamba >/dev/null; then
  echo "These tests need redis-server or valkey-server on the path, or micromamba to install it." >&2
  exit 2
fi
micromamba create -y -q -p "$1" --override-channels -c conda-forge redis-server
