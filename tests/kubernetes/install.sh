#!/usr/bin/env bash
# Installs Helm, a Kubernetes control plane and bubblewrap from conda-forge in the folder $1.
set -euo pipefail
here=$(dirname "${BASH_SOURCE[0]}")
"$here/../cluster/install.sh" "$1" # These too run in a namespace.
folder=$1 wanted="$1 $(cksum <"${BASH_SOURCE[0]}")"
[ "$(cat "$folder/installed" 2>/dev/null)" = "$wanted" ] && exit
if ! command -v micromamba >/dev/null; then
  echo "These tests need micromamba, to install Helm and Kubernetes." >&2
  exit 2
fi
rm -rf "$folder"
micromamba create -y -q -p "$folder" --override-channels -c conda-forge \
  kubernetes-helm=4.2.0 kubernetes-server=1.34.3 kubernetes-client=1.34.3 etcd=3.4.16 bubblewrap redis-server
echo "$wanted" >"$folder/installed"
