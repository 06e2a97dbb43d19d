#!/usr/bin/env bash
if ! command -v chromium chromium-browser google-chrome >/dev/null; then
  echo "These tests need chromium or google-chrome on the path." >&2
  exit 2
fi
