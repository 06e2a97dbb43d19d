#!/usr/bin/env bash
# Installs llama.cpp from conda-forge in the folder $1, unless llama-server is on the path.
set -euo pipefail
folder=$1
if [ -x "$folder/bin/llama-server" ] || command -v llama-server >/dev/null; then
  exit
fi
if ! command -v micromamba >/dev/null; then
  echo "These tests need llama-server on the path, or micromamba to install it." >&2
  exit 2
fi
micromamba create -y -q -p "$folder" --override-channels -c conda-forge 'llama.cpp=9222=cpu*'
