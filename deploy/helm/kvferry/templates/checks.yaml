{{- /* It renders nothing. It refuses the mistakes that values.schema.json can't explain. */ -}}
{{- $v := .Values }}
{{- if not $v.model }}
{{- fail "model is missing. Give a Hugging Face name or a folder under /models, as in --set model=Qwen/Qwen3-8B." }}
{{- end }}
{{- if not $v.image.repository }}
{{- fail "image.repository is missing. kvferry publishes no image, so build deploy/Dockerfile, push it, and name it here." }}
{{- end }}

{{- $instead := dict
  "model" "Set model."
  "host" "Clients connect to gateway.service."
  "port" "Set gateway.service.port."
  "listen" "Each pod listens on its own address."
  "advertise-address" "Each pod listens on its own address."
  "scheduler" "The roles find the schedulers through their Service."
  "cluster-secret-file" "Set existingSecret."
  "admin-key" "Set existingSecret."
  "api-key" "Set apiKey.secretName."
  "response-store" "Set redis.external.secretName."
  "shutdown-delay-s" "Set gateway.shutdownDelaySeconds."
  "shutdown-timeout-s" "Set the role's shutdownTimeoutSeconds."
  "tensor-parallel-size" "Set instance.gpus."
  "instances" "Set instance.replicas."
  "gateways" "Set gateway.replicas."
  "min-instances" "Set autoscaling.minReplicas."
  "max-instances" "Set autoscaling.maxReplicas."
  "target-load" "Set autoscaling.targetLoad."
}}
{{- range $where, $settings := dict "settings" $v.settings "gateway.settings" $v.gateway.settings "scheduler.settings" $v.scheduler.settings "instance.settings" $v.instance.settings }}
{{- range $name, $_ := $settings }}
{{- if not (regexMatch "^[a-z][a-z0-9-]*$" $name) }}
{{- fail (printf "%s.%s isn't a flag's name. Write it like max-model-len, with no dashes in front." $where $name) }}
{{- end }}
{{- with get $instead $name }}
{{- fail (printf "%s.%s is the chart's to set. %s" $where $name .) }}
{{- end }}
{{- if and (eq $name "unit-size") (ne $where "instance.settings") }}
{{- fail (printf "%s.unit-size belongs in instance.settings. The chart passes it to the schedulers." $where) }}
{{- end }}
{{- end }}
{{- end }}

{{- $unit := include "kvferry.unitSize" . | int }}
{{- $counts := dict "instance.replicas" $v.instance.replicas }}
{{- if $v.autoscaling.enabled }}
{{- $counts = dict "autoscaling.minReplicas" $v.autoscaling.minReplicas "autoscaling.maxReplicas" $v.autoscaling.maxReplicas }}
{{- if le (int $v.autoscaling.maxReplicas) (int $v.autoscaling.minReplicas) }}
{{- fail "autoscaling.maxReplicas must be more than autoscaling.minReplicas." }}
{{- end }}
{{- end }}
{{- range $name, $count := $counts }}
{{- if mod $count $unit }}
{{- fail (printf "%s is %d, which isn't a multiple of the unit-size, %d." $name (int $count) $unit) }}
{{- end }}
{{- end }}

{{- if eq (get $v.instance.settings "engine" | toString) "remote" }}
{{- if $v.instance.gpus }}
{{- fail "The remote engine uses no GPU. Set instance.gpus=0." }}
{{- end }}
{{- if $v.autoscaling.enabled }}
{{- fail "autoscaling adds pods of kvferry, and no upstreams for the remote engine. Scale the upstreams' own Deployment." }}
{{- end }}
{{- end }}

{{- if and $v.serviceMonitor.enabled $v.networkPolicy.enabled (not $v.networkPolicy.monitoring) }}
{{- fail "The NetworkPolicy would keep Prometheus out. Name its namespace or pods in networkPolicy.monitoring." }}
{{- end }}
