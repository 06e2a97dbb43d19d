{{/* A map of settings as flags. A number goes through JSON, or a large one would get an exponent. */}}
{{- define "kvferry.flags" -}}
{{- range $name, $value := omit . "engine-args" }}
{{- if kindIs "bool" $value }}
- --{{ ternary "" "no-" $value }}{{ $name }}
{{- else if not (kindIs "invalid" $value) }}
{{- range kindIs "slice" $value | ternary $value (list $value) }}
- {{ printf "--%s=%s" $name (kindIs "string" . | ternary . (toJson .)) | quote }}
{{- end }}
{{- end }}
{{- end }}
{{- with get . "engine-args" }}
- "--"
{{- range . }}
- {{ kindIs "string" . | ternary . (toJson .) | quote }}
{{- end }}
{{- end }}
{{- end }}

{{/* Takes a variable's name, a Secret's name and its key. */}}
{{- define "kvferry.secretVariable" -}}
- name: {{ index . 0 }}
  valueFrom:
    secretKeyRef: {name: {{ index . 1 | quote }}, key: {{ index . 2 | quote }}}
{{- end }}

{{/*
A role's pod template. It takes `of`, as for kvferry.selector, the role's `values`, `port`,
`graceSeconds`, and `own`, which is YAML with what only this role has: args, flags, env, volumes,
volumeMounts, limits and tolerations.
*/}}
{{- define "kvferry.pod" -}}
{{- $root := first .of }}
{{- $role := index .of 1 }}
{{- $all := $root.Values }}
{{- $values := .values }}
{{- $own := fromYaml .own }}
{{- with $own.Error }}{{ fail . }}{{ end }}
{{- $selector := include "kvferry.selector" .of }}
{{- $scheme := eq $role "gateway" | ternary (include "kvferry.gatewayScheme" $root) "http" | upper -}}
metadata:
  labels:
    {{- merge (fromYaml $selector) ($values.podLabels | default dict) | toYaml | nindent 4 }}
  {{- with $values.podAnnotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  terminationGracePeriodSeconds: {{ .graceSeconds }}
  automountServiceAccountToken: false
  enableServiceLinks: false
  {{- /* As process 1, a role would miss a SIGTERM during its start, and nobody would reap orphans. */}}
  shareProcessNamespace: true
  securityContext: {{- toYaml $all.podSecurityContext | nindent 4 }}
  {{- with $all.imagePullSecrets }}
  imagePullSecrets: {{- toYaml . | nindent 4 }}
  {{- end }}
  {{- range $field := list "nodeSelector" "affinity" "priorityClassName" "runtimeClassName" }}
  {{- with get $values $field }}
  {{ $field }}: {{ toJson . }}
  {{- end }}
  {{- end }}
  {{- with concat ($own.tolerations | default list) ($values.tolerations | default list) }}
  tolerations: {{- toYaml . | nindent 4 }}
  {{- end }}
  topologySpreadConstraints:
    - topologyKey: kubernetes.io/hostname
      maxSkew: 1
      whenUnsatisfiable: ScheduleAnyway
      matchLabelKeys: [pod-template-hash]
      labelSelector:
        matchLabels: {{- $selector | nindent 10 }}
  containers:
    - name: {{ $role }}
      image: {{ printf "%s:%s" $all.image.repository ($all.image.tag | default $root.Chart.AppVersion | toJson | trimAll "\"") | quote }}
      imagePullPolicy: {{ $all.image.pullPolicy }}
      command: [kvferry, {{ $role }}]
      args:
        {{- with $own.args }}{{ toYaml . | nindent 8 }}{{ end }}
        - --cluster-secret-file=/etc/kvferry/cluster-secret
        {{- if ne $role "scheduler" }}
        - --scheduler={{ include "kvferry.fullname" $root }}-scheduler:7400
        {{- end }}
        {{- include "kvferry.flags" (mergeOverwrite (deepCopy $all.settings) $values.settings $own.flags) | trim | nindent 8 }}
      env:
        {{- if not $own.limits }}
        {{- /* CUDA's images ask for every GPU of the node, even in a pod that was given none. */}}
        - {name: NVIDIA_VISIBLE_DEVICES, value: void}
        {{- end }}
        {{- with concat ($own.env | default list) ($values.env | default list) }}{{ toYaml . | nindent 8 }}{{ end }}
      ports:
        - {name: http, containerPort: {{ .port }}}
      {{- range $probe, $path := dict "startup" "/health" "liveness" "/health" "readiness" "/ready" }}
      {{ $probe }}Probe:
        httpGet: {path: {{ $path }}, port: http, scheme: {{ $scheme }}}
        {{- get $all.probes $probe | toYaml | nindent 8 }}
      {{- end }}
      {{- $resources := deepCopy ($values.resources | default dict) }}
      {{- with $own.limits }}{{ $resources = mergeOverwrite $resources (dict "limits" .) }}{{ end }}
      resources: {{- toYaml $resources | nindent 8 }}
      {{- /* vLLM's libraries compile kernels as they run, into folders of their own choice. */}}
      securityContext:
        {{- mergeOverwrite (dict "readOnlyRootFilesystem" (ne $role "instance")) $all.securityContext | toYaml | nindent 8 }}
      volumeMounts:
        - {name: cluster-secret, mountPath: /etc/kvferry, readOnly: true}
        - {name: tmp, mountPath: /tmp}
        - {name: home, mountPath: /home/vllm}
        {{- with concat ($own.volumeMounts | default list) ($values.volumeMounts | default list) }}{{ toYaml . | nindent 8 }}{{ end }}
  volumes:
    - name: cluster-secret
      secret:
        secretName: {{ include "kvferry.secretName" $root }}
        items: [{key: cluster-secret, path: cluster-secret}]
    - {name: tmp, emptyDir: {}}
    - {name: home, emptyDir: {}}
    {{- with concat ($own.volumes | default list) ($values.volumes | default list) }}{{ toYaml . | nindent 4 }}{{ end }}
{{- end }}
