# kubectl create secret generic dfbnet --from-literal=api-key=...
# kubectl apply -f deploy/kubernetes.yaml
#
# Push the image of docker/gpu.Dockerfile to your registry, and name it below. The claim
# `dfbnet-bundle` holds your bundle.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: dfbnet
spec:
  replicas: 1
  # The startup probe's 1,800 s, and time for the old pod to stop and the image to be pulled.
  progressDeadlineSeconds: 2700
  # An old pod gives up its GPU first, so a lone replica is down until the new one is ready.
  # With a GPU to spare, swap the two numbers.
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels: {app: dfbnet}
  template:
    metadata:
      labels: {app: dfbnet}
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      # The pause below, then the default upload timeout and deadline.
      terminationGracePeriodSeconds: 70
      securityContext: {runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001}
      containers:
        - name: dfbnet
          image: dfbnet-gpu:0.1.0
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 8001}
          env:
            - {name: DFBNET_GRPC_PORT, value: "8001"}
            - {name: DFBNET_LOG_JSON, value: "1"}
            - name: DFBNET_API_KEY
              valueFrom:
                secretKeyRef: {name: dfbnet, key: api-key}
          resources:
            requests: {cpu: "4", memory: 4Gi}
            limits: {memory: 8Gi, nvidia.com/gpu: 1}
          # The first start builds the TensorRT engines.
          startupProbe:
            httpGet: {path: /health/ready, port: http}
            periodSeconds: 5
            failureThreshold: 360
          readinessProbe:
            httpGet: {path: /health/ready, port: http}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health/live, port: http}
            timeoutSeconds: 5
            # 90 s: a huge image can hold up a worker, which the server replaces if it has hung.
            failureThreshold: 9
          lifecycle:
            # Until the Service has stopped sending requests here.
            preStop:
              exec: {command: [sleep, "5"]}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: bundle, mountPath: /opt/bundle, readOnly: true}
            - {name: engines, mountPath: /var/cache/dfbnet}
      volumes:
        - name: bundle
          persistentVolumeClaim: {claimName: dfbnet-bundle, readOnly: true}
        - name: engines
          emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  name: dfbnet
spec:
  selector: {app: dfbnet}
  ports:
    - {name: http, port: 8000, targetPort: http}
    - {name: grpc, port: 8001, targetPort: grpc}
