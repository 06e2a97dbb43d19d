{{/*
Every model as a JSON list. Each has the values of `instance` with its own on top, and these:
  servedName  the name that clients ask for
  suffix      the end of its resources' names, which stays when its weights change
  where       where its values were given, for messages
  unitSize
*/}}
{{- define "kvferry.models" -}}
{{- $given := list }}
{{- if .Values.model }}
{{- $given = list (merge (dict "suffix" "instance" "where" "instance") (pick .Values "model" "name" "aliases" "adapters")) }}
{{- end }}
{{- range $index, $entry := .Values.models }}
{{- $suffix := printf "instance-%s" (include "kvferry.slug" $entry.name) }}
{{- $given = append $given (merge (dict "suffix" $suffix "where" (printf "models[%d]" $index)) $entry) }}
{{- end }}
{{- $models := list }}
{{- range $given }}
{{- $model := mergeOverwrite (deepCopy $.Values.instance) . }}
{{- $derived := dict "servedName" (.name | default .model) "unitSize" (get $model.settings "unit-size" | default 1) }}
{{- $models = append $models (merge $derived $model) }}
{{- end }}
{{- toJson $models }}
{{- end }}

{{/* A model's name as part of a resource's. A hash keeps apart those that had to be changed. */}}
{{- define "kvferry.slug" -}}
{{- $slug := regexReplaceAll "[^a-z0-9]+" (lower .) "-" | trunc 30 | trimAll "-" }}
{{- eq $slug . | ternary $slug (printf "%s-%s" $slug (sha256sum . | trunc 6) | trimPrefix "-") }}
{{- end }}

{{/* The time for an old instance to drain, for a node to pull the image, and for a model to load. */}}
{{- define "kvferry.progressDeadline" -}}
{{- $longest := 0 }}
{{- range include "kvferry.models" . | fromJsonArray }}
{{- $longest = add .shutdownTimeoutSeconds 900 (get .settings "startup-timeout-s" | default 1800) | max $longest }}
{{- end }}
{{- $longest }}
{{- end }}
