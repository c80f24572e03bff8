# The extension, with two replicas. It needs cert-manager, as Cluster API does. Replace the image and the two scripts.
apiVersion: v1
kind: Namespace
metadata: {name: quorate-system}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: capi-extension, namespace: quorate-system}
spec:
  replicas: 2
  selector: {matchLabels: {app: capi-extension}}
  template:
    metadata: {labels: {app: capi-extension}}
    spec:
      serviceAccountName: capi-extension
      containers:
        - name: extension
          image: &image registry.example/capi-extension:latest
          env: [{name: IMAGE, value: *image}]
          args:
            - --image=$(IMAGE)
            - --metrics-address=:8080
            - --releases=v1.35.12,v1.36.8
            - --install-kubeadm=/opt/install-kubeadm "$VERSION"
            - --install-kubelet=/opt/install-kubelet "$VERSION" && systemctl restart kubelet
          ports: [{name: hooks, containerPort: 9443}, {name: metrics, containerPort: 8080}]
          readinessProbe: {tcpSocket: {port: 9443}}
          volumeMounts: [{name: tls, mountPath: /etc/capi-extension, readOnly: true}]
          securityContext:
            runAsNonRoot: true
            runAsUser: 65532
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
      volumes: [{name: tls, secret: {secretName: capi-extension-tls}}]
---
apiVersion: v1
kind: Service
metadata: {name: capi-extension, namespace: quorate-system}
spec:
  selector: {app: capi-extension}
  ports: [{port: 443, targetPort: 9443}]
---
apiVersion: cert-manager.io/v1
kind: Issuer
metadata: {name: capi-extension, namespace: quorate-system}
spec: {selfSigned: {}}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata: {name: capi-extension, namespace: quorate-system}
spec:
  dnsNames: [capi-extension.quorate-system.svc]
  issuerRef: {name: capi-extension}
  secretName: capi-extension-tls
---
apiVersion: runtime.cluster.x-k8s.io/v1beta2
kind: ExtensionConfig
metadata:
  name: quorate
  annotations: {runtime.cluster.x-k8s.io/inject-ca-from-secret: quorate-system/capi-extension-tls}
spec:
  clientConfig: {service: {name: capi-extension, namespace: quorate-system, port: 443}}
  # The namespaces that have the RoleBinding of rbac.yaml.
  namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: default}}
