{{- $name := include "kvferry.fullname" . }}
{{- range $model := include "kvferry.models" . | fromJsonArray }}
{{- with $model.autoscaling }}{{ if .enabled }}
{{- $release := .metricLabels | default (dict "service" (printf "%s-scheduler" $name)) }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {{- include "kvferry.metadata" (list $ "instance" $model.suffix) | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ $name }}-{{ $model.suffix }}}
  minReplicas: {{ .minReplicas }}
  maxReplicas: {{ .maxReplicas }}
  metrics:
    - type: External
      external:
        metric:
          name: kvferry_desired_instances
          selector:
            matchLabels: {{ merge (dict "model" $model.servedName) $release | toJson }}
        {{- /* At 1 for each pod, there are as many pods as the metric says. */}}
        target: {type: AverageValue, averageValue: "1"}
  {{- with .behavior }}
  behavior: {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}{{ end }}
{{- end }}
