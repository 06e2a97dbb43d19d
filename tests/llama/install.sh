#!/usr/bin/env bash
# Installs llama.cpp and Ollama from conda-forge in the folder $1, unless they are on the path.
set -euo pipefail

install() {
  local program=$1 folder=$2 package=$3
  if [ -x "$folder/bin/$program" ] || command -v "$program" >/dev/null; then
    return
  fi
  if ! command -v micromamba >/dev/null; then
    echo "These tests need $program on the path, or micromamba to install it." >&2
    exit 2
  fi
  micromamba create -y -q -p "$folder" --override-channels -c conda-forge "$package"
}

install llama-server "$1" 'llama.cpp=9222=cpu*'
# Each has its own ggml, so they don't share an environment.
install ollama "$1/ollama" 'ollama=0.24.0=cpu*'
