apiVersion: apps/v1
kind: Deployment
metadata: {{- include "kvferry.metadata" (list . "scheduler") | nindent 2 }}
spec:
  replicas: {{ .Values.scheduler.replicas }}
  minReadySeconds: {{ .Values.scheduler.minReadySeconds }}
  progressDeadlineSeconds: {{ include "kvferry.progressDeadline" . }}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {{- include "kvferry.selector" (list . "scheduler") | nindent 6 }}
  template:
    {{- include "kvferry.pod" (dict "of" (list . "scheduler") "values" .Values.scheduler "port" 7400 "graceSeconds" 10 "own" "flags: {listen: 0.0.0.0:7400}") | nindent 4 }}
---
{{- /* Gateways and instances link to every address of this name. */}}
apiVersion: v1
kind: Service
metadata: {{- include "kvferry.metadata" (list . "scheduler") | nindent 2 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "kvferry.selector" (list . "scheduler") | nindent 4 }}
  ports:
    - {name: http, port: 7400, targetPort: http}
