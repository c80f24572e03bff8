# The permissions that drain needs. Bind it with a ClusterRoleBinding.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: quorate-drain
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [get, patch, watch]}
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
  - {apiGroups: [""], resources: [pods/eviction], verbs: [create]}
  - {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [list, watch]}
  # Optional. To set the Node conditions DrainInProgress and Drained.
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
  # Optional. To find a webhook that moves pods whose budget allows no eviction.
  - {apiGroups: [admissionregistration.k8s.io], resources: [validatingwebhookconfigurations, mutatingwebhookconfigurations], verbs: [list]}
  - {apiGroups: [""], resources: [namespaces], verbs: [list]}
  # To wait for volumes to detach, except those of the pods that stay.
  - {apiGroups: [storage.k8s.io], resources: [volumeattachments], verbs: [list, watch]}
  - {apiGroups: [""], resources: [persistentvolumeclaims], verbs: [get]}
---
# The further permissions that drain --surge needs.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: quorate-drain-surge
rules:
  - {apiGroups: [""], resources: [pods], verbs: [patch]}
  - {apiGroups: [""], resources: [services, persistentvolumeclaims], verbs: [list]}
  - {apiGroups: [apps], resources: [deployments], verbs: [list]}
  - {apiGroups: [apps], resources: [replicasets], verbs: [list, watch]}
