# One job on a dedicated cluster, for KubeRay 1.6 or newer. Replace IMAGE and BUCKET; see docs/launching.md.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: capt-ray  # grant it access to the bucket with EKS Pod Identity or GKE Workload Identity
---
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: capt-ray
spec:
  entrypoint: >-
    python /opt/capt-ray/jobs/adapt.py /opt/capt-ray/jobs/adapt.yaml
    model=s3://BUCKET/runs/base data=s3://BUCKET/data/phase-1 items=s3://BUCKET/data/items.parquet
    out=s3://BUCKET/runs/phase-1 device=cuda actors=8 workers=8 wait=900
  backoffLimit: 2  # a retry gets a new cluster, and resumes from `out`
  shutdownAfterJobFinishes: true
  submitterPodTemplate:
    metadata:
      labels: &labels {app.kubernetes.io/part-of: capt-ray}
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      securityContext: &non-root {runAsNonRoot: true, seccompProfile: {type: RuntimeDefault}}
      affinity: &on-demand
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  - {key: cloud.google.com/gke-spot, operator: DoesNotExist}
                  - {key: eks.amazonaws.com/capacityType, operator: NotIn, values: [SPOT]}
                  - {key: karpenter.sh/capacity-type, operator: NotIn, values: [spot]}
      containers:
        - name: submitter
          image: &image IMAGE
          env: &env  # AWS_ENDPOINT_URL goes here and in the head's env, for an S3 other than Amazon's
            - &no-usage-stats {name: RAY_USAGE_STATS_ENABLED, value: "0"}
          securityContext: &unprivileged {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          resources:
            requests: {cpu: 500m, memory: 1Gi}
            limits: {memory: 1Gi}
  rayClusterSpec:
    rayVersion: 2.61.0
    authOptions:
      mode: token  # the operator creates a Secret, and sets RAY_AUTH_MODE and RAY_AUTH_TOKEN in the containers
    enableInTreeAutoscaling: true
    autoscalerOptions:
      idleTimeoutSeconds: 600  # longer than the gaps between a job's stages
      securityContext: *unprivileged
    headGroupSpec:
      serviceType: ClusterIP
      enableIngress: false
      rayStartParams:
        num-cpus: "0"  # runs no tasks, only the driver and about 1 GB per running sweep trial
        dashboard-host: 0.0.0.0  # for the operator and the submitter; the NetworkPolicy blocks other clients
      template:
        metadata:
          labels: *labels
        spec:
          serviceAccountName: capt-ray
          securityContext: *non-root
          affinity: *on-demand
          containers:
            - name: head
              image: *image
              env:
                - *no-usage-stats
                - name: HF_TOKEN  # for gated or private models; the driver passes it to the workers
                  valueFrom:
                    secretKeyRef: {name: huggingface, key: token, optional: true}
              securityContext: *unprivileged
              resources:
                requests: {cpu: "4", memory: 32Gi}
                limits: {cpu: "4", memory: 32Gi}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 8
        rayStartParams: {}
        template:
          metadata:
            labels: *labels
          spec:
            serviceAccountName: capt-ray
            automountServiceAccountToken: false  # only the head's autoscaler needs the Kubernetes API
            securityContext: *non-root
            affinity:
              nodeAffinity:
                requiredDuringSchedulingIgnoredDuringExecution:
                  nodeSelectorTerms:  # any one of them
                    - matchExpressions: [{key: cloud.google.com/gke-spot, operator: In, values: ["true"]}]
                    - matchExpressions: [{key: eks.amazonaws.com/capacityType, operator: In, values: [SPOT]}]
                    - matchExpressions: [{key: karpenter.sh/capacity-type, operator: In, values: [spot]}]
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
              - {key: cloud.google.com/gke-spot, operator: Exists, effect: NoSchedule}
            containers:
              - name: worker
                image: *image
                env: *env
                securityContext: *unprivileged
                resources:
                  requests: {cpu: "14", memory: 48Gi, nvidia.com/gpu: "1"}
                  limits: {cpu: "14", memory: 48Gi, nvidia.com/gpu: "1"}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: capt-ray
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/part-of: capt-ray}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/part-of: capt-ray}
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: ray-system}  # where the operator is installed
          podSelector:
            matchLabels: {app.kubernetes.io/component: kuberay-operator}
      ports:
        - {protocol: TCP, port: 8265}
