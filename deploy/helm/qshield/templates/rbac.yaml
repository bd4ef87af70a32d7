apiVersion: v1
kind: ServiceAccount
metadata: {{- include "qshield.metadata" . | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: qshield
  labels: {{- include "qshield.labels" . | nindent 4 }}
rules:
  # To tell sidecars who is at each address, and to check that a token's pod still exists.
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch]
  - apiGroups: [""]
    resources: [services]
    verbs: [list, watch]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
  - apiGroups: [authentication.k8s.io]
    resources: [tokenreviews]
    verbs: [create]
  # To give its own webhook a CA.
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations]
    resourceNames: [qshield]
    verbs: [get, patch]
  - apiGroups: [qshield.internal]
    resources: [clustermeshpolicies, meshpolicies]
    verbs: [list, watch]
  - apiGroups: [qshield.internal]
    resources: [clustermeshpolicies/status, meshpolicies/status]
    verbs: [patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: qshield
  labels: {{- include "qshield.labels" . | nindent 4 }}
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: qshield }
subjects:
  - { kind: ServiceAccount, name: qshield, namespace: {{ .Release.Namespace | quote }} }
{{- if .Values.database.secret }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- include "qshield.metadata" . | nindent 2 }}
rules:
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [qshield-keys]
    verbs: [get, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- include "qshield.metadata" . | nindent 2 }}
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: Role, name: qshield }
subjects:
  - { kind: ServiceAccount, name: qshield, namespace: {{ .Release.Namespace | quote }} }
{{- end }}
