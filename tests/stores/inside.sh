#!/usr/bin/env bash
# The two stores' tests run side by side.
PYTEST_ADDOPTS="-n 2 --dist loadgroup ${PYTEST_ADDOPTS:-}" exec "$@"
