# Required. The reference of an image built from docker/Dockerfile.
image: ""
imagePullSecrets: []

# Ignored if autoscaling is enabled.
replicas: 2
# GPUs per replica. If it is 0, use the CPU image.
gpus: 1
resources:
  requests: {cpu: 4, memory: 8Gi}
  limits: {memory: 8Gi}
nodeSelector: {}
tolerations: []

# `models` and `data` are pod volume sources, such as {persistentVolumeClaim: {claimName: models}}, and are
# mounted read-only. If `models` is empty, only the bundled style model is served.
models: {}
# The volume for --data-root: the files that requests may refer to by path.
data: {}

tls:
  # A kubernetes.io/tls Secret for the Service's DNS name. A renewed certificate needs no restart.
  secret: ""
  # Requires clients to present a certificate signed by the Secret's ca.crt.
  clientCertificates: false
# A Secret with the key "token". Either tokenSecret or tls.clientCertificates is required.
tokenSecret: ""
# Serves without TLS or credentials, for example behind a service mesh that provides both.
insecure: false

# Additional flags for `slideaug serve`, such as --encoder=/models/resnet18.
extraArgs: []
env: []
graceSeconds: 20

# Requires a metrics adapter, such as prometheus-adapter, that serves slideaug_queued_batches as a pod metric.
autoscaling:
  enabled: false
  minReplicas: 1
  maxReplicas: 4
  queuedBatches: 8

# Denies all traffic except ingress from `callers` and `scrapers` and the rules in `egress`.
networkPolicy:
  enabled: true
  callers:
    - podSelector: {}
  scrapers:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}
  egress: []

# Creates a ServiceMonitor and a PrometheusRule for the Prometheus Operator, and a ConfigMap for Grafana's
# dashboard sidecar.
monitoring:
  enabled: false
  labels: {}
