# One image for all three roles. Build it from the root of the repository:
#   docker build -f deploy/Dockerfile -t REGISTRY/kvferry:0.1.0 .
ARG VLLM_IMAGE=vllm/vllm-openai:v0.35.0
FROM ${VLLM_IMAGE}

ARG EXTRAS=redis,otel
USER root
COPY LICENSE README.md pyproject.toml /tmp/kvferry/
COPY src /tmp/kvferry/src
# uv keeps the torch that vLLM was built for. Pods can't write bytecode, so it is compiled here.
RUN uv pip install --system --no-cache --compile-bytecode "/tmp/kvferry[${EXTRAS}]" \
    && rm -r /tmp/kvferry \
    && kvferry instance --help >/dev/null

# vLLM's image has this user, whose files belong to group 0.
USER 2000:0
ENV HOME=/home/vllm
WORKDIR /home/vllm
EXPOSE 7400 8000
ENTRYPOINT ["kvferry"]
CMD ["--help"]
