apiVersion: v1
kind: Service
metadata: {{- include "qshield.metadata" . | nindent 2 }}
spec:
  selector: {{- include "qshield.selector" . | nindent 4 }}
  ports:
    - { name: control, port: 7443, targetPort: control }
    - { name: webhook, port: 9443, targetPort: webhook }
