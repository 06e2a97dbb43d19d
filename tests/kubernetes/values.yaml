# The release under test: the chart's defaults, but with the sim engine and short waits.
model: /models/smol
name: smol
image: {repository: registry.example/kvferry, tag: current}
weights:
  volume:
    persistentVolumeClaim: {claimName: weights}
apiKey: {secretName: clients}
tenants: {secretName: clients}
# Timeouts are long, because on a busy machine a slow process isn't a dead one.
settings: {heartbeat-timeout-s: 60}
gateway:
  shutdownDelaySeconds: 5
  minReadySeconds: 0
  settings: {migration-timeout-s: 60}
scheduler:
  minReadySeconds: 3
instance:
  minReadySeconds: 1
  settings: {engine: sim, profile: /models/profile.yaml, transfer-timeout-s: 60}
probes:
  startup: {periodSeconds: 1, timeoutSeconds: 60, failureThreshold: 600}
  liveness: {timeoutSeconds: 60, failureThreshold: 60}
  readiness: {periodSeconds: 1, timeoutSeconds: 60}
