{{- define "kvferry.instance" }}
{{- $all := .root.Values }}
{{- $values := .values }}
args: [{{ $values.model | quote }}]
flags:
  listen: 0.0.0.0:7400
  advertise-address: $(POD_IP)
  shutdown-timeout-s: {{ int $values.shutdownTimeoutSeconds }}
  served-model-name: {{ prepend ($values.aliases | default list) $values.servedName | toJson }}
  {{- with $values.adapters }}
  lora-modules:
    {{- range $name, $path := . }}
    - {{ printf "%s=%s" $name $path | quote }}
    {{- end }}
  {{- end }}
  {{- if gt (int $values.gpus) 1 }}
  tensor-parallel-size: {{ $values.gpus }}
  {{- end }}
env:
- name: POD_IP
  valueFrom:
    fieldRef: {fieldPath: status.podIP}
- {name: HF_HUB_CACHE, value: /models/hub}
{{- with $all.hubToken }}{{ if .secretName }}
{{ include "kvferry.secretVariable" (list "HF_TOKEN" .secretName .key) }}
{{- end }}{{ end }}
volumeMounts:
- {name: weights, mountPath: /models}
- {name: shm, mountPath: /dev/shm}
volumes:
- {{ merge (dict "name" "weights") ($all.weights.volume | default (dict "emptyDir" dict)) | toJson }}
- name: shm
  emptyDir: {medium: Memory, sizeLimit: {{ $values.sharedMemory | quote }}}
{{- if $values.gpus }}
limits:
  {{ $values.gpuResource }}: {{ $values.gpus }}
tolerations:
- {key: {{ $values.gpuResource }}, operator: Exists, effect: NoSchedule}
{{- end }}
{{- end }}

{{- range $values := include "kvferry.models" . | fromJsonArray }}
{{- $of := list $ "instance" $values.suffix }}
{{- $unit := int $values.unitSize }}
{{- $fewest := $values.autoscaling.enabled | ternary $values.autoscaling.minReplicas $values.replicas | int }}
{{- $own := include "kvferry.instance" (dict "root" $ "values" $values) }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "kvferry.metadata" $of | nindent 2 }}
spec:
  {{- if not $values.autoscaling.enabled }}
  replicas: {{ $values.replicas }}
  {{- end }}
  minReadySeconds: {{ $values.minReadySeconds }}
  progressDeadlineSeconds: {{ include "kvferry.progressDeadline" $ }}
  strategy:
    {{- if $values.strategy }}
    {{- toYaml $values.strategy | nindent 4 }}
    {{- else if gt $fewest $unit }}
    {{- /* A pod takes its whole unit with it, so two at a time could stop two units. */}}
    type: RollingUpdate
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
    {{- else }}
    type: RollingUpdate
    rollingUpdate: {maxSurge: {{ $unit }}, maxUnavailable: 0}
    {{- end }}
  selector:
    matchLabels: {{- include "kvferry.selector" $of | nindent 6 }}
  template:
    {{- include "kvferry.pod" (dict "of" $of "values" $values "port" 7400 "graceSeconds" (add $values.shutdownTimeoutSeconds 15) "own" $own) | nindent 4 }}
---
{{- end }}
{{- /* Only for scraping. The other roles learn an instance's address from the scheduler. */}}
apiVersion: v1
kind: Service
metadata: {{- include "kvferry.metadata" (list . "instance") | nindent 2 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "kvferry.selector" (list . "instance") | nindent 4 }}
  ports:
    - {name: http, port: 7400, targetPort: http}
