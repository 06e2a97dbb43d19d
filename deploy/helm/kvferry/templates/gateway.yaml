{{- define "kvferry.gateway" }}
{{- $secret := include "kvferry.secretName" . }}
flags:
  host: 0.0.0.0
  port: 8000
  shutdown-delay-s: {{ int .Values.gateway.shutdownDelaySeconds }}
  shutdown-timeout-s: {{ int .Values.gateway.shutdownTimeoutSeconds }}
  {{- $models := include "kvferry.models" . | fromJsonArray }}
  {{- /* A lone model that has no name changes its served name with its weights. */}}
  {{- with first $models }}{{ if or .name (rest $models) }}
  default-model: {{ quote .servedName }}
  {{- end }}{{ end }}
  {{- with .Values.tenants }}{{ if .secretName }}
  tenants: /etc/kvferry-tenants/tenants.yaml
{{- /* The kubelet updates a Secret's files only if the whole folder is mounted. */}}
volumeMounts:
- {name: tenants, mountPath: /etc/kvferry-tenants, readOnly: true}
volumes:
- name: tenants
  secret:
    secretName: {{ quote .secretName }}
    items: [{key: {{ quote .key }}, path: tenants.yaml}]
{{- end }}{{ end }}
env:
{{ include "kvferry.secretVariable" (list "KVFERRY_ADMIN_KEY" $secret "admin-key") }}
{{- with .Values.apiKey }}{{ if .secretName }}
{{ include "kvferry.secretVariable" (list "KVFERRY_API_KEY" .secretName .key) }}
{{- end }}{{ end }}
{{- with .Values.redis.external }}{{ if .secretName }}
{{ include "kvferry.secretVariable" (list "KVFERRY_RESPONSE_STORE" .secretName .key) }}
{{- end }}{{ end }}
{{- if include "kvferry.ownRedis" . }}
{{ include "kvferry.secretVariable" (list "REDIS_PASSWORD" $secret "redis-password") }}
- name: KVFERRY_RESPONSE_STORE
  value: redis://:$(REDIS_PASSWORD)@{{ include "kvferry.fullname" . }}-redis:6379/0
{{- end }}
{{- end }}

{{- $values := .Values.gateway }}
{{- $grace := add $values.shutdownDelaySeconds $values.shutdownTimeoutSeconds 10 }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "kvferry.metadata" (list . "gateway") | nindent 2 }}
spec:
  replicas: {{ $values.replicas }}
  minReadySeconds: {{ $values.minReadySeconds }}
  {{- /* A gateway is ready only once an instance is. */}}
  progressDeadlineSeconds: {{ include "kvferry.progressDeadline" . }}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {{- include "kvferry.selector" (list . "gateway") | nindent 6 }}
  template:
    {{- include "kvferry.pod" (dict "of" (list . "gateway") "values" $values "port" 8000 "graceSeconds" $grace "own" (include "kvferry.gateway" .)) | nindent 4 }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "kvferry.metadata" (list . "gateway") | nindent 2 }}
  {{- with $values.service.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ $values.service.type }}
  selector: {{- include "kvferry.selector" (list . "gateway") | nindent 4 }}
  ports:
    - {name: http, port: {{ $values.service.port }}, targetPort: http}
