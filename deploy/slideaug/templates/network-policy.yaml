{{- with .Values.networkPolicy }}
{{- if .enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
{{ include "slideaug.metadata" $ }}
spec:
  podSelector:
    matchLabels: {{- include "slideaug.selector" $ | nindent 6 }}
  policyTypes: [Ingress, Egress]
  # A rule with an empty `from` list would allow every source, so it is omitted.
  ingress:
    {{- with .callers }}
    - {from: {{ toJson . }}, ports: [{port: 50051}]}
    {{- end }}
    {{- with .scrapers }}
    - {from: {{ toJson . }}, ports: [{port: 9464}]}
    {{- end }}
  egress: {{ toJson .egress }}
{{- end }}
{{- end }}
