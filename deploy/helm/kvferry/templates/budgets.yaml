{{- if .Values.podDisruptionBudget.enabled }}
{{- $deployments := list (list . "gateway") (list . "scheduler") }}
{{- range include "kvferry.models" . | fromJsonArray }}
{{- $deployments = append $deployments (list $ "instance" .suffix) }}
{{- end }}
{{- range $deployments }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "kvferry.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "kvferry.selector" . | nindent 6 }}
{{- end }}
{{- end }}
