{{- if .Values.podDisruptionBudget.enabled }}
{{- range list "gateway" "scheduler" "instance" }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "kvferry.metadata" (list $ .) | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "kvferry.selector" (list $ .) | nindent 6 }}
{{- end }}
{{- end }}
