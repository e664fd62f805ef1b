apiVersion: apps/v1
kind: Deployment
metadata:
  name: shop
spec:
  replicas: 2
  selector:
    matchLabels: {app: shop}
  template:
    metadata:
      labels: {app: shop}
    spec:
      # Longer than stop_timeout + kill_timeout. stop_delay takes the place of a preStop hook.
      terminationGracePeriodSeconds: 30
      containers:
        - name: shop
          image: shop
          ports:
            - {name: http, containerPort: 8000}
            - {name: admin, containerPort: 9000}
          livenessProbe:
            httpGet: {path: /livez, port: admin}
            initialDelaySeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: admin}
            periodSeconds: 2
          resources:
            limits: {cpu: "2", memory: 1Gi}  # One worker for each CPU.
          securityContext:
            readOnlyRootFilesystem: true
          volumeMounts:
            - {name: tmp, mountPath: /tmp}  # Only for `kubectl exec ... aiocluster top`.
      volumes:
        - {name: tmp, emptyDir: {}}
