{{- if .Values.autoscaling.enabled }}
{{- $values := .Values.autoscaling }}
{{- $name := include "kvferry.fullname" . }}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {{- include "kvferry.metadata" (list . "instance") | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ $name }}-instance}
  minReplicas: {{ $values.minReplicas }}
  maxReplicas: {{ $values.maxReplicas }}
  metrics:
    - type: External
      external:
        metric:
          name: kvferry_desired_instances
          selector:
            matchLabels: {{ $values.metricLabels | default (dict "service" (printf "%s-scheduler" $name)) | toJson }}
        {{- /* At 1 for each pod, there are as many pods as the metric says. */}}
        target: {type: AverageValue, averageValue: "1"}
  {{- with $values.behavior }}
  behavior: {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}
