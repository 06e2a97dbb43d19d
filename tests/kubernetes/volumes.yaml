# The node keeps a folder for each claim, so these volumes only let the claims bind.
apiVersion: v1
kind: PersistentVolume
metadata: {name: weights}
spec:
  capacity: {storage: 1Gi}
  accessModes: [ReadWriteMany]
  hostPath: {path: /unused/weights}
---
apiVersion: v1
kind: PersistentVolume
metadata: {name: redis}
spec:
  capacity: {storage: 4Gi}
  accessModes: [ReadWriteOnce]
  hostPath: {path: /unused/redis}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: weights}
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 1Gi}
