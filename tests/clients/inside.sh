#!/usr/bin/env bash
# Runs `PYTHON ARGS` with the clients' Python instead, with a network that has only loopback, and
# with processes of its own, so that no client's worker outlives the tests.
python=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)/.venv-clients/bin/python
# LiteLLM would fetch a price list and other files, and LangChain may have been told to send traces.
export LITELLM_LOCAL_MODEL_COST_MAP=True LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS=True
export LANGSMITH_TRACING=false LANGSMITH_TRACING_V2=false LANGCHAIN_TRACING_V2=false
export OPENAI_AGENTS_DISABLE_TRACING=1 # It sends traces to OpenAI by default.
export HF_HUB_OFFLINE=1 HF_HUB_DISABLE_TELEMETRY=1
# LiteLLM brings tiktoken's vocabularies, which LangChain would otherwise download.
TIKTOKEN_CACHE_DIR=$(echo "${python%/bin/python}"/lib/*/site-packages/litellm/litellm_core_utils/tokenizers)
export TIKTOKEN_CACHE_DIR
export PATH=$PATH:/usr/sbin
export OMP_NUM_THREADS=1 # Threads that spin for a busy core are several times slower.
export PYTEST_ADDOPTS="-n 2 --dist loadfile ${PYTEST_ADDOPTS:-}"
exec unshare --map-root-user --net --pid --fork --kill-child --mount-proc sh -c '
  ip link set lo up && "$@"; exit $?' sh "$python" "${@:2}"
