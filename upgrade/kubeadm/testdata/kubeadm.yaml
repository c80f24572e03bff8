# Each directory beside this file holds what that release's kubeadm renders from it, with
# kubernetesVersion set, in `kubeadm init phase control-plane all` and `kubeadm init phase etcd local`.
apiVersion: kubeadm.k8s.io/v1beta4
kind: InitConfiguration
localAPIEndpoint: {advertiseAddress: 192.0.2.11}
nodeRegistration: {name: cp1, criSocket: "unix:///run/containerd/containerd.sock"}
---
apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
apiServer:
  extraArgs:
    - {name: service-account-issuer, value: "https://new.example"}
    - {name: service-account-issuer, value: "https://earlier.example"}
