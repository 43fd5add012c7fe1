{{- if .Values.monitoring.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
{{ include "slideaug.metadata" . }}
    {{- with .Values.monitoring.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  # Sets the job label to slideaug, independently of the release name.
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels: {{- include "slideaug.selector" . | nindent 6 }}
  endpoints:
    - {port: metrics, interval: 15s}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
{{ include "slideaug.metadata" . }}
    {{- with .Values.monitoring.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec: {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
---
apiVersion: v1
kind: ConfigMap
{{ include "slideaug.metadata" . }}
    grafana_dashboard: "1"
data:
  slideaug.json: {{ .Files.Get "files/dashboard.json" | quote }}
{{- end }}
