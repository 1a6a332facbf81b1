# The learner, which kustomization.yaml joins to the server.
#
# The learner has a pod of its own. When one process runs out of memory, Kubernetes kills its
# whole container; and while one container is down, its whole pod gets no traffic.
#
# Push the image of `docker build --target learner -f docker/gpu.Dockerfile .`, and name it below.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: dfbnet-learner
spec:
  replicas: 1
  # The old pod gives up its GPU first.
  strategy: {type: Recreate}
  selector:
    matchLabels: {app: dfbnet-learner}
  template:
    metadata:
      labels: {app: dfbnet-learner}
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        # The server's user, since the images are private.
        runAsUser: 10001
        runAsNonRoot: true
        fsGroup: 10001
        # By default, each mount would make them readable by the group.
        fsGroupChangePolicy: OnRootMismatch
      containers:
        - name: learner
          image: dfbnet-learner:0.1.0
          args: [dfbnet, learn, /opt/bundle, --data, /var/lib/dfbnet/sample]
          resources:
            requests: {cpu: "4", memory: 8Gi}
            # The learner times the exits, so it needs the server's kind of GPU.
            limits: {memory: 16Gi, nvidia.com/gpu: 1}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: bundle, mountPath: /opt/bundle}
            - {name: sample, mountPath: /var/lib/dfbnet/sample}
            - {name: cache, mountPath: /var/cache/dfbnet}
      volumes:
        - name: bundle
          persistentVolumeClaim: {claimName: dfbnet-bundle}
        - name: sample
          persistentVolumeClaim: {claimName: dfbnet-sample}
        - name: cache
          emptyDir: {}
