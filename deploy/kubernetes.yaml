# Needs the image from the Dockerfile in a registry, NVIDIA's device plugin, metrics-server, and:
#   kubectl create secret generic sensorserve --from-literal=api-key=KEY \
#     --from-literal=database=postgresql://USER:PASSWORD@HOST/DATABASE
# It serves the shipped model. For your own, mount a volume that holds them at /models.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: sensorserve
spec:
  selector:
    matchLabels: { app: sensorserve }
  strategy: # An old pod frees its GPU first. An extra pod could wait for one forever.
    rollingUpdate: { maxSurge: 0, maxUnavailable: 1 }
  template:
    metadata:
      labels: { app: sensorserve }
    spec:
      enableServiceLinks: false # Otherwise the Service below would set SENSORSERVE_PORT to a URL.
      terminationGracePeriodSeconds: 45
      securityContext: { runAsNonRoot: true, runAsUser: 10001 }
      tolerations:
        - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
      containers:
        - name: sensorserve
          image: sensorserve:latest
          command: [sensorserve, serve, --host, 0.0.0.0, --device, cuda]
          env:
            - { name: SENSORSERVE_LOG_FORMAT, value: json }
            - name: SENSORSERVE_API_KEY
              valueFrom:
                secretKeyRef: { name: sensorserve, key: api-key }
            - name: SENSORSERVE_DATABASE # The replicas must share their lab values.
              valueFrom:
                secretKeyRef: { name: sensorserve, key: database }
          ports:
            - { name: http, containerPort: 8000 }
          resources:
            requests: { cpu: "1", memory: 4Gi }
            limits: { memory: 8Gi, nvidia.com/gpu: 1 }
          startupProbe:
            httpGet: { path: /health/ready, port: http }
            periodSeconds: 3
            failureThreshold: 60
          readinessProbe:
            httpGet: { path: /health/ready, port: http }
            timeoutSeconds: 3
          livenessProbe:
            httpGet: { path: /health/live, port: http }
            timeoutSeconds: 3
          lifecycle:
            preStop: # The Service stops sending before the port closes.
              exec: { command: [sleep, "5"] }
---
apiVersion: v1
kind: Service
metadata:
  name: sensorserve
spec:
  selector: { app: sensorserve }
  ports:
    - { port: 8000, targetPort: http }
---
# By CPU: for networks this small, parsing requests fills a core long before they fill a GPU.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: sensorserve
spec:
  scaleTargetRef: { apiVersion: apps/v1, kind: Deployment, name: sensorserve }
  minReplicas: 2
  maxReplicas: 8
  behavior:
    scaleUp: # A new pod's diagnostics fill a core after it is ready, which looks like load.
      stabilizationWindowSeconds: 300
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: { type: Utilization, averageUtilization: 70 }
