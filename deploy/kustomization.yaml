# kubectl apply -k deploy
#
# The server of kubernetes.yaml, which now keeps a sample, and a learner that adds exits from it.
# Both write to the claims `dfbnet-bundle` and `dfbnet-sample`, which must be ReadWriteMany.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [kubernetes.yaml, learner.yaml]
patches:
  - patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata:
        name: dfbnet
      spec:
        template:
          spec:
            securityContext: {fsGroupChangePolicy: OnRootMismatch}
            containers:
              - name: dfbnet
                env:
                  - {name: DFBNET_LEARN, value: /var/lib/dfbnet/sample}
                  - {name: DFBNET_EXTERNAL_LEARNER, value: "1"}
                volumeMounts:
                  # The server rolls back a version that saves less.
                  - {name: bundle, mountPath: /opt/bundle, readOnly: false}
                  - {name: sample, mountPath: /var/lib/dfbnet/sample}
            volumes:
              - name: bundle
                persistentVolumeClaim: {claimName: dfbnet-bundle, readOnly: false}
              - name: sample
                persistentVolumeClaim: {claimName: dfbnet-sample}
