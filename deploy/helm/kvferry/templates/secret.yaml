{{- if not .Values.existingSecret }}
{{- $name := include "kvferry.fullname" . }}
{{- /* With a new secret, an upgrade's new pods couldn't link to the old ones. */}}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace $name).data | default dict }}
apiVersion: v1
kind: Secret
metadata:
  {{- set (include "kvferry.metadata" (list . "secret") | fromYaml) "name" $name | toYaml | nindent 2 }}
data:
  {{- range list "cluster-secret" "admin-key" "redis-password" }}
  {{ . }}: {{ get $kept . | default (randAlphaNum 48 | b64enc) | quote }}
  {{- end }}
{{- end }}
