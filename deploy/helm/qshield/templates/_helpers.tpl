{{/* Every object has a fixed name, so that Helm refuses a second control plane in one cluster. */}}
{{- define "qshield.labels" -}}
{{ include "qshield.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "qshield.selector" -}}
app.kubernetes.io/name: qshield
{{- end }}

{{- define "qshield.metadata" -}}
name: qshield
namespace: {{ .Release.Namespace | quote }}
labels: {{- include "qshield.labels" . | nindent 2 }}
{{- end }}

{{- define "qshield.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}

{{- define "qshield.host" -}}
qshield.{{ .Release.Namespace }}.svc
{{- end }}
