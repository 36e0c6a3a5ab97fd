# A KubeRay job (operator 1.6 or later) on 2 to 8 GPUs. Set the image and the bucket, then:
#   kubectl apply -f cluster/rayjob.yaml
# The nodes must be able to pull the image, and the GPU nodes need NVIDIA driver 580 or later.
# `name` and `storage` identify the run, so it resumes on a retry, or if the job is recreated.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: raytrainer
  # To use a cloud role instead of the Secret `raytrainer-s3`, as on EKS:
  # annotations:
  #   eks.amazonaws.com/role-arn: arn:aws:iam::123456789012:role/raytrainer
---
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: raytrainer-emotion
spec:
  entrypoint: >-
    raytrainer train /opt/raytrainer/configs/emotion.yaml
    storage=s3://my-bucket/runs data.train=s3://my-bucket/corpus/train.csv
    'scaling.workers=[2,8]' scaling.device=cuda scaling.wait_seconds=1200
  backoffLimit: 3
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 300
  rayClusterSpec:
    rayVersion: 2.61.0
    authOptions:
      mode: token
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"  # the head runs only the driver
      template:
        spec:
          serviceAccountName: raytrainer
          containers:
            - name: head
              image: &image registry.example.org/raytrainer:0.2.0
              envFrom: &credentials
                - secretRef:
                    name: raytrainer-s3
                    optional: true
              resources:
                requests: {cpu: "4", memory: 16Gi}
                limits: {cpu: "4", memory: 16Gi}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            serviceAccountName: raytrainer
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: worker
                image: *image
                envFrom: *credentials
                resources:
                  requests: {cpu: "16", memory: 96Gi, nvidia.com/gpu: "4"}
                  limits: {cpu: "16", memory: 96Gi, nvidia.com/gpu: "4"}
