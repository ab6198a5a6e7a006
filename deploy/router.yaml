apiVersion: apps/v1
kind: Deployment
metadata:
  name: baton-router
spec:
  replicas: 1
  # A worker belongs to one router, so a new one cannot get ready while the old one lives.
  strategy: {type: Recreate}
  selector:
    matchLabels: {app: baton, role: router}
  template:
    metadata:
      labels: {app: baton, role: router}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8000"}
    spec:
      # Longer than the pause below and --shutdown-timeout, in which running requests finish.
      terminationGracePeriodSeconds: 70
      automountServiceAccountToken: false
      containers:
        - name: router
          image: baton:0.1.0
          args: [router, $(MODEL), --host=0.0.0.0, --port=8000, --shutdown-timeout=60, --log-format=json]
          envFrom:
            - configMapRef: {name: baton}
            - secretRef: {name: baton}
          ports:
            - {name: http, containerPort: 8000}
          # /health is 503 without workers, which restarting the router would not mend.
          startupProbe:
            tcpSocket: {port: http}
            periodSeconds: 2
            failureThreshold: 150
          livenessProbe:
            httpGet: {path: /metrics, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
          # Time for the Service to stop sending requests, before the router stops taking them.
          lifecycle:
            preStop:
              exec: {command: [sleep, "5"]}
          resources:
            requests: {cpu: "1", memory: 1Gi}
          securityContext: {runAsNonRoot: true, allowPrivilegeEscalation: false}
---
# For clients.
apiVersion: v1
kind: Service
metadata:
  name: baton
spec:
  selector: {app: baton, role: router}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
# For workers, which must reach the router before it is ready.
apiVersion: v1
kind: Service
metadata:
  name: baton-join
spec:
  publishNotReadyAddresses: true
  selector: {app: baton, role: router}
  ports:
    - {name: http, port: 8000, targetPort: http}
