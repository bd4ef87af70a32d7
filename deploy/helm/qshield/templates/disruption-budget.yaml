apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "qshield.metadata" . | nindent 2 }}
spec:
  # minAvailable would keep the node of a single replica from ever being drained.
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "qshield.selector" . | nindent 6 }}
