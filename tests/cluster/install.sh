#!/usr/bin/env bash
# These tests have no network, so their model is fetched first.
set -euo pipefail
if ! command -v ip >/dev/null || ! unshare -rn true; then
  echo "These tests need Linux, iproute2, and leave to make namespaces with \`unshare -rn\`." >&2
  exit 2
fi
"$(dirname "$1")/.venv/bin/python" -c '
from kvferry.models.model import find_model
from tests.models import SMOL
find_model(SMOL).fetch_weights()'
