{{- if .Values.networkPolicy.enabled }}
{{- $values := .Values.networkPolicy }}
{{- range $component := list "gateway" "scheduler" "instance" (include "kvferry.ownRedis" . | empty | ternary "" "redis") | compact }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "kvferry.metadata" (list $ $component) | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "kvferry.selector" (list $ $component) | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    {{- if eq $component "gateway" }}
    - ports: [{port: http}]
      {{- with $values.clients }}
      from: {{- toYaml . | nindent 8 }}
      {{- end }}
    {{- else }}
    - ports: [{port: {{ eq $component "redis" | ternary "redis" "http" }}}]
      from:
        - podSelector:
            matchLabels: {{- include "kvferry.selector" (list $ "gateway") | nindent 14 }}
    {{- end }}
    {{- if has $component (list "scheduler" "instance") }}
    - from:
        - podSelector:
            matchLabels: {{- include "kvferry.selector" (list $ "instance") | nindent 14 }}
      {{- /* Between instances, units and most migration backends choose ports of their own. */}}
      {{- if eq $component "scheduler" }}
      ports: [{port: http}]
      {{- end }}
    {{- end }}
    {{- if and $values.monitoring (ne $component "redis") }}
    - ports: [{port: http}]
      from: {{- toYaml $values.monitoring | nindent 8 }}
    {{- end }}
{{- end }}
{{- end }}
