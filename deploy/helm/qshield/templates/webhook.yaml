apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: qshield
  labels: {{- include "qshield.labels" . | nindent 4 }}
webhooks:
  {{- range $labelled := list "namespace" "pod" }}
  {{- $byNamespace := eq $labelled "namespace" }}
  - name: {{ $labelled }}.mesh.qshield.internal
    namespaceSelector:
      matchExpressions:
        - { key: qshield.internal/mesh, operator: {{ ternary "In" "NotIn" $byNamespace }}, values: [enabled] }
        # The control plane and the cluster's DNS must be able to start while the webhook is down.
        - { key: kubernetes.io/metadata.name, operator: NotIn, values: [kube-system, {{ $.Release.Namespace | quote }}] }
    objectSelector:
      matchExpressions:
        {{- if $byNamespace }}
        - { key: qshield.internal/mesh, operator: NotIn, values: [disabled] }
        {{- else }}
        - { key: qshield.internal/mesh, operator: In, values: [enabled] }
        {{- end }}
    rules:
      - { apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE] }
    # The control plane adds the caBundle.
    clientConfig:
      service: { name: qshield, namespace: {{ $.Release.Namespace | quote }}, port: 9443, path: /inject }
    failurePolicy: Fail
    reinvocationPolicy: IfNeeded
    sideEffects: None
    admissionReviewVersions: [v1]
  {{- end }}
