#!/usr/bin/env bash
# Installs Codex and Claude Code from npm, in the folder $1.
set -euo pipefail
here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
folder=$1
if ! command -v ip >/dev/null || ! unshare -rn true; then
  echo "These tests need Linux, iproute2, and leave to make namespaces with \`unshare -rn\`." >&2
  exit 2
fi
if ! command -v npm >/dev/null; then
  echo "These tests need Node.js and npm. On Debian: apt-get install npm." >&2
  exit 2
fi
(cd "$here/../.." && "$(dirname "$folder")/.venv/bin/python" -m tests.templates)

wanted=$(cat "$here/install.sh" "$here/package.json" | cksum)
[ "$(cat "$folder/installed" 2>/dev/null)" = "$wanted" ] && exit
echo "Installing Codex and Claude Code into $folder." >&2

mkdir -p "$folder/bin"
cp "$here/package.json" "$folder"
# None of their code may run outside the namespace, so no install script does.
if ! npm install --prefix "$folder" --ignore-scripts --no-audit --no-fund >"$folder/install.log" 2>&1; then
  tail -n 30 "$folder/install.log" >&2
  exit 1
fi
ln -sfr "$folder/node_modules/.bin/codex" "$folder/bin/codex"
claude=("$folder"/node_modules/@anthropic-ai/claude-code-linux-*/claude)
ln -sfr "${claude[0]}" "$folder/bin/claude"
echo "$wanted" >"$folder/installed"
