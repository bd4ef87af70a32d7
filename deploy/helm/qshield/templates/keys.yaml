{{- /* Where the fleet's keys are kept. Running pods trust only those keys, so they outlast the release. */}}
{{- if .Values.database.secret }}
{{- if lookup "v1" "PersistentVolumeClaim" .Release.Namespace "qshield" }}
{{- fail "the fleet's keys are on the volume claim qshield, and database.secret would make new ones that no running pod trusts; see docs/reference/helm-chart.md#changing-the-database" }}
{{- end }}
# The first replica fills it.
apiVersion: v1
kind: Secret
metadata:
  name: qshield-keys
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "qshield.labels" . | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep
{{- else }}
{{- if lookup "v1" "Secret" .Release.Namespace "qshield-keys" }}
{{- fail "the fleet's keys are in the secret qshield-keys, so set database.secret as before; see docs/reference/helm-chart.md#changing-the-database" }}
{{- end }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "qshield.metadata" . | nindent 2 }}
  annotations:
    helm.sh/resource-policy: keep
spec:
  accessModes: [ReadWriteOnce]
  {{- with .Values.storage.className }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests:
      storage: {{ .Values.storage.size | quote }}
{{- end }}
