# The Service is headless so that a client resolves every replica and balances its calls across them. A
# virtual IP address would pin each connection to one replica.
apiVersion: v1
kind: Service
{{ include "slideaug.metadata" . }}
spec:
  clusterIP: None
  selector: {{- include "slideaug.selector" . | nindent 4 }}
  ports:
    - {name: grpc, port: 50051, targetPort: grpc}
    - {name: metrics, port: 9464, targetPort: metrics}
