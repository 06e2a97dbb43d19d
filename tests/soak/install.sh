#!/usr/bin/env bash
if [ "$(uname)" != Linux ]; then
  echo "A soak measures processes through /proc, so these tests need Linux." >&2
  exit 2
fi
