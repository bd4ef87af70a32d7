# The application in docs/how-to/kubernetes.md. Nothing in it knows of qshield.
apiVersion: v1
kind: Namespace
metadata: { name: shop }
---
apiVersion: v1
kind: ServiceAccount
metadata: { name: web, namespace: shop }
---
apiVersion: v1
kind: ServiceAccount
metadata: { name: client, namespace: shop }
---
apiVersion: v1
kind: Service
metadata: { name: web, namespace: shop }
spec:
  selector: { app: web }
  ports:
    - { port: 80, targetPort: 8080 }
---
apiVersion: apps/v1
kind: Deployment
metadata: { name: web, namespace: shop }
spec:
  replicas: 2
  selector:
    matchLabels: { app: web }
  template:
    metadata:
      labels: { app: web }
    spec:
      serviceAccountName: web
      containers:
        - name: web
          image: busybox:1.37
          env:
            - { name: GREETING, value: hello }
          command:
            - sh
            - -c
            - |
              trap exit TERM
              echo "$GREETING from $HOSTNAME" > /tmp/index.html
              httpd -f -p 8080 -h /tmp & wait
          readinessProbe:
            httpGet: { path: /, port: 8080 }
            periodSeconds: 3
            timeoutSeconds: 5
          # With or without a mesh, clients need a moment to learn that a pod is going.
          lifecycle:
            preStop:
              sleep: { seconds: 5 }
---
apiVersion: apps/v1
kind: Deployment
metadata: { name: client, namespace: shop }
spec:
  selector:
    matchLabels: { app: client }
  template:
    metadata:
      labels: { app: client }
    spec:
      serviceAccountName: client
      containers:
        - name: client
          image: busybox:1.37
          command:
            - sh
            - -c
            - |
              trap exit TERM
              while sleep 0.2; do wget -q -T 30 -O - http://web || echo FAILED; done
