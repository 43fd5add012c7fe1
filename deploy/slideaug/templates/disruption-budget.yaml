apiVersion: policy/v1
kind: PodDisruptionBudget
{{ include "slideaug.metadata" . }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "slideaug.selector" . | nindent 6 }}
