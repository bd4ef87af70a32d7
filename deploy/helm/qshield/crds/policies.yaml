apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: clustermeshpolicies.qshield.internal
spec:
  group: qshield.internal
  scope: Cluster
  names: { kind: ClusterMeshPolicy, plural: clustermeshpolicies, categories: [qshield] }
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources: { status: {} }
      additionalPrinterColumns:
        - { name: Policy, type: string, jsonPath: .spec.policy }
        - { name: Phase, type: string, jsonPath: .status.phase }
        - { name: Step, type: string, jsonPath: .status.step }
        - { name: Message, type: string, jsonPath: .status.message }
      schema:
        openAPIV3Schema:
          description: The policy of every meshed pod.
          type: object
          required: [spec]
          x-kubernetes-validations:
            - rule: self.metadata.name == 'default'
              message: a cluster has one policy, named default
          properties:
            spec:
              type: object
              required: [policy]
              properties:
                policy:
                  description: A built-in policy, as `qshield policy list` shows them.
                  type: string
                  enum: [compatible, hybrid, post-quantum, cnsa2, hqc, lattice-free]
                keyExchange:
                  description: Replaces the policy's key exchanges. The preferred one comes first.
                  type: array
                  minItems: 1
                  maxItems: 64
                  items: { type: string, maxLength: 64 }
                signatures:
                  description: Replaces the algorithms that a certificate chain may use.
                  type: array
                  minItems: 1
                  maxItems: 64
                  items: { type: string, maxLength: 64 }
                cipherSuites:
                  description: Replaces the policy's TLS 1.3 cipher suites.
                  type: array
                  minItems: 1
                  maxItems: 64
                  items: { type: string, maxLength: 64 }
                drain:
                  description: How long a connection that no longer complies may stay open, such as 10m.
                  type: string
                  maxLength: 64
                cutOff:
                  description: Skips the preview.
                  type: boolean
                force:
                  description: Goes on without the pods that don't confirm.
                  type: boolean
                now:
                  description: Skips the steps, and closes the connections that don't comply at once.
                  type: boolean
            status:
              type: object
              properties:
                observedGeneration: { type: integer, format: int64 }
                phase:
                  description: Active, RollingOut, Pending, Blocked, Invalid or Overridden.
                  type: string
                step:
                  description: The step of its rollout, which is certify, accept or require.
                  type: string
                message: { type: string }
                conditions:
                  type: array
                  items:
                    type: object
                    properties:
                      type: { type: string }
                      status: { type: string }
                      reason: { type: string }
                      message: { type: string }
                      observedGeneration: { type: integer, format: int64 }
                      lastTransitionTime: { type: string, format: date-time }
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: meshpolicies.qshield.internal
spec:
  group: qshield.internal
  scope: Namespaced
  names: { kind: MeshPolicy, plural: meshpolicies, categories: [qshield] }
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources: { status: {} }
      additionalPrinterColumns:
        - { name: Policy, type: string, jsonPath: .spec.policy }
        - { name: Phase, type: string, jsonPath: .status.phase }
        - { name: Step, type: string, jsonPath: .status.step }
        - { name: Message, type: string, jsonPath: .status.message }
      schema:
        openAPIV3Schema:
          description: A narrower policy than the cluster's, for a namespace or some of its pods.
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              required: [policy]
              properties:
                policy:
                  description: A built-in policy, as `qshield policy list` shows them.
                  type: string
                  enum: [compatible, hybrid, post-quantum, cnsa2, hqc, lattice-free]
                keyExchange:
                  description: Replaces the policy's key exchanges. The preferred one comes first.
                  type: array
                  minItems: 1
                  maxItems: 64
                  items: { type: string, maxLength: 64 }
                signatures:
                  description: Replaces the algorithms that a certificate chain may use.
                  type: array
                  minItems: 1
                  maxItems: 64
                  items: { type: string, maxLength: 64 }
                cipherSuites:
                  description: Replaces the policy's TLS 1.3 cipher suites.
                  type: array
                  minItems: 1
                  maxItems: 64
                  items: { type: string, maxLength: 64 }
                drain:
                  description: How long a connection that no longer complies may stay open, such as 10m.
                  type: string
                  maxLength: 64
                selector:
                  description: Leave it out for every pod in the namespace.
                  type: object
                  required: [matchLabels]
                  properties:
                    matchLabels:
                      type: object
                      maxProperties: 16
                      additionalProperties: { type: string, maxLength: 63 }
                    matchExpressions:
                      description: Not supported. If it weren't listed, the API server could drop it, and so widen the policy.
                      type: array
                      maxItems: 0
                      items: { type: object }
            status:
              type: object
              properties:
                observedGeneration: { type: integer, format: int64 }
                phase:
                  description: Active, RollingOut, Pending, Blocked, Invalid or Overridden.
                  type: string
                step:
                  description: The step of its rollout, which is certify, accept or require.
                  type: string
                message: { type: string }
                conditions:
                  type: array
                  items:
                    type: object
                    properties:
                      type: { type: string }
                      status: { type: string }
                      reason: { type: string }
                      message: { type: string }
                      observedGeneration: { type: integer, format: int64 }
                      lastTransitionTime: { type: string, format: date-time }
