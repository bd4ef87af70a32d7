# Untested: no cluster has run this. It needs Kubernetes 1.29, the image from deploy/Dockerfile, and
#   kubectl create secret generic web-tls --from-file=tls.crt=web.crt --from-file=tls.key=web.key
# qshield notices when the secret changes. Have the service listen on loopback alone.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: web
spec:
  selector:
    matchLabels: { app: web }
  template:
    metadata:
      labels: { app: web }
    spec:
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        fsGroup: 65532
        seccompProfile: { type: RuntimeDefault }
      initContainers:
        - name: qshield
          image: qshield
          imagePullPolicy: IfNotPresent
          # So it starts before the service, and stops after it.
          restartPolicy: Always
          args:
            - serve
            - --listen=0.0.0.0:8443
            - --to=127.0.0.1:8080
            # Anyone may connect. To require client certificates, give --client-ca instead.
            - --public
            - --cert=/tls/tls.crt
            - --key=/tls/tls.key
            - --admin=0.0.0.0:9090
          ports:
            - { name: tls, containerPort: 8443 }
          readinessProbe:
            httpGet: { path: /readyz, port: 9090 }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: tls, mountPath: /tls, readOnly: true }
      containers:
        - name: web
          image: python:3-slim
          args: [python3, -m, http.server, --bind, 127.0.0.1, --directory, /tmp, "8080"]
      volumes:
        - name: tls
          secret: { secretName: web-tls, defaultMode: 0440 }
---
apiVersion: v1
kind: Service
metadata:
  name: web
spec:
  selector: { app: web }
  ports:
    - { port: 443, targetPort: 8443 }
