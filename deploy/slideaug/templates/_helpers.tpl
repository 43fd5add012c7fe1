{{- define "slideaug.name" -}}
{{- ternary .Release.Name (printf "%s-slideaug" .Release.Name) (contains "slideaug" .Release.Name) | trunc 63 | trimSuffix "-" -}}
{{- end -}}

{{- define "slideaug.selector" -}}
app.kubernetes.io/name: slideaug
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- /* The output ends inside the labels map, so that a caller can append labels. */ -}}
{{- define "slideaug.metadata" -}}
metadata:
  name: {{ include "slideaug.name" . }}
  labels:
    {{- include "slideaug.selector" . | nindent 4 }}
    app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
    app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end -}}
