{{- if include "kvferry.ownRedis" . }}
{{- $values := .Values.redis }}
apiVersion: apps/v1
kind: StatefulSet
metadata: {{- include "kvferry.metadata" (list . "redis") | nindent 2 }}
spec:
  replicas: 1
  serviceName: {{ include "kvferry.fullname" . }}-redis
  selector:
    matchLabels: {{- include "kvferry.selector" (list . "redis") | nindent 6 }}
  template:
    metadata:
      labels: {{- include "kvferry.selector" (list . "redis") | nindent 8 }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext: {{- toYaml .Values.podSecurityContext | nindent 8 }}
      {{- range $field, $value := dict "imagePullSecrets" .Values.imagePullSecrets "nodeSelector" $values.nodeSelector "tolerations" $values.tolerations }}
      {{- with $value }}
      {{ $field }}: {{ toJson . }}
      {{- end }}
      {{- end }}
      containers:
        - name: redis
          image: {{ $values.image | quote }}
          command: [redis-server]
          {{- /* The gateways evict old responses themselves. */}}
          args: [--requirepass, $(REDIS_PASSWORD), --maxmemory-policy, noeviction, --dir, /data, --appendonly, "yes", --save, ""]
          env:
            {{- include "kvferry.secretVariable" (list "REDIS_PASSWORD" (include "kvferry.secretName" .) "redis-password") | nindent 12 }}
          ports:
            - {name: redis, containerPort: 6379}
          {{- range $probe, $timing := .Values.probes }}
          {{ $probe }}Probe:
            tcpSocket: {port: redis}
            {{- toYaml $timing | nindent 12 }}
          {{- end }}
          resources: {{- toYaml $values.resources | nindent 12 }}
          securityContext:
            {{- mergeOverwrite (dict "readOnlyRootFilesystem" true) .Values.securityContext | toYaml | nindent 12 }}
          volumeMounts:
            - {name: data, mountPath: /data}
  {{- if $values.persistence.enabled }}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with $values.persistence.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ $values.persistence.size | quote }}}
  {{- else }}
      volumes:
        - {name: data, emptyDir: {}}
  {{- end }}
---
apiVersion: v1
kind: Service
metadata: {{- include "kvferry.metadata" (list . "redis") | nindent 2 }}
spec:
  selector: {{- include "kvferry.selector" (list . "redis") | nindent 4 }}
  ports:
    - {name: redis, port: 6379, targetPort: redis}
{{- end }}
