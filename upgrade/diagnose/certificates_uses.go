package diagnose

import (
	"cmp"
	"crypto/x509"
	"net"
	"net/netip"
	"net/url"
	"path"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade"
)

// certificateUse is what one consumer, such as a listener or a client, requires of a certificate.
// Its paths are those on the machine, not in a container.
type certificateUse struct {
	// consumer names the use in a message, and pod is the consumer if that is a static pod.
	consumer string
	pod      *staticPod
	// Either kubeconfigPath is set, or certificatePath and keyPath.
	kubeconfigPath, certificatePath, keyPath string
	// optional means that the file may be missing.
	optional bool
	// maxSeverity and affectedLayers apply to every fault of the use.
	maxSeverity    upgrade.Severity
	affectedLayers []Layer

	usages []x509.ExtKeyUsage
	// caPath is the bundle that the peer trusts, or "" if that is not on this machine.
	caPath string
	// hosts maps each name or address that the certificate must have to the severity of its absence.
	hosts map[string]upgrade.Severity
	// The subject must have one of commonNames or one of groups, unless both are empty.
	commonNames, groups []string
	subjectSeverity     upgrade.Severity
}

var (
	clientAuth = []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth}
	serverAuth = []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth}
)

const (
	kubeletKubeconfig = kubernetesDir + "/kubelet.conf"
	mastersGroup      = "system:masters"
)

// findPod returns the static pod of component, or nil.
func (m *machineState) findPod(component skew.Component) *staticPod {
	if i := slices.IndexFunc(m.pods, func(p *staticPod) bool { return identifyComponent(p.pod) == component }); i >= 0 {
		return m.pods[i]
	}
	return nil
}

// resolveFlag is resolvePath for the value of flag. It returns "" if p is nil.
func (p *staticPod) resolveFlag(flag string) string {
	if p == nil {
		return ""
	}
	return p.resolvePath(parsePodFlags(p.pod)[flag])
}

// resolvePath translates a path in the container to the machine's. It returns "" unless the file is on a hostPath volume.
func (p *staticPod) resolvePath(name string) string {
	name = path.Clean(name)
	var innermost corev1.VolumeMount
	for _, mount := range findMainContainer(p.pod).VolumeMounts {
		mount.MountPath = path.Clean(mount.MountPath)
		if strings.HasPrefix(name+"/", mount.MountPath+"/") && len(mount.MountPath) > len(innermost.MountPath) {
			innermost = mount
		}
	}
	for _, volume := range p.pod.Spec.Volumes {
		if volume.Name == innermost.Name && volume.HostPath != nil && innermost.SubPathExpr == "" {
			return path.Join(volume.HostPath.Path, innermost.SubPath, strings.TrimPrefix(name, innermost.MountPath))
		}
	}
	return ""
}

// parseURLFlag returns the https URLs in a comma-separated flag.
func (p *staticPod) parseURLFlag(flag string) (urls []*url.URL) {
	if p == nil {
		return nil
	}
	for text := range strings.SplitSeq(parsePodFlags(p.pod)[flag], ",") {
		if u, err := url.Parse(text); err == nil && u.Scheme == "https" && !strings.Contains(u.Host, "$(") {
			urls = append(urls, u)
		}
	}
	return urls
}

// newKeyPairUse returns the use of the certificate and key that two flags of p name.
func newKeyPairUse(p *staticPod, consumer, certificateFlag, keyFlag string, usages []x509.ExtKeyUsage, layer Layer) certificateUse {
	return certificateUse{
		consumer: consumer, pod: p, certificatePath: p.resolveFlag(certificateFlag), keyPath: p.resolveFlag(keyFlag),
		usages: usages, maxSeverity: upgrade.Critical, affectedLayers: listAffectedLayers(layer), hosts: map[string]upgrade.Severity{},
	}
}

// listCertificateUses derives the uses from the static pods' flags and kubeadm's kubeconfigs.
// kubeletCAPath is the bundle against which the kubelet verifies its clients.
func (m *machineState) listCertificateUses(kubeletCAPath string) []certificateUse {
	server := m.findPod(skew.APIServer)
	newKubeconfigUse := func(consumer, file string, layer Layer, groups ...string) certificateUse {
		return certificateUse{
			consumer: consumer, kubeconfigPath: file, optional: true, usages: clientAuth, caPath: server.resolveFlag("client-ca-file"),
			maxSeverity: upgrade.Critical, affectedLayers: listAffectedLayers(layer), groups: groups, subjectSeverity: upgrade.Warning,
		}
	}
	superAdmin := newKubeconfigUse("the super-admin", kubernetesDir+"/super-admin.conf", "", mastersGroup)
	superAdmin.maxSeverity = upgrade.Warning
	uses := []certificateUse{
		newKubeconfigUse("the kubelet", kubeletKubeconfig, LayerNodes),
		newKubeconfigUse("the administrator", kubernetesDir+"/admin.conf", "", "kubeadm:cluster-admins", mastersGroup),
		superAdmin,
	}
	for _, component := range []skew.Component{skew.ControllerManager, skew.Scheduler} {
		pod := m.findPod(component)
		use := newKubeconfigUse(string(component), pod.resolveFlag("kubeconfig"), LayerControllers, mastersGroup)
		use.pod, use.optional, use.commonNames = pod, false, []string{"system:" + string(component)}
		uses = append(uses, use)
	}
	uses = slices.Concat(uses, listAPIServerUses(server, kubeletCAPath), listEtcdUses(server, m.findPod(skew.Etcd)))
	return slices.DeleteFunc(uses, func(u certificateUse) bool {
		return u.kubeconfigPath == "" && (u.certificatePath == "" || u.keyPath == "")
	})
}

func listAPIServerUses(server *staticPod, kubeletCAPath string) []certificateUse {
	if server == nil {
		return nil
	}
	flags := parsePodFlags(server.pod)
	serving := newKeyPairUse(server, "kube-apiserver's listener", "tls-cert-file", "tls-private-key-file", serverAuth, LayerAPIServer)
	if flags["tls-sni-cert-key"] == "" { // Otherwise any name or address may have a certificate of its own.
		serving.hosts[apiServiceHost] = upgrade.Warning
		if ip, _, _ := net.SplitHostPort(parseAdvertisedAddress(server.pod)); net.ParseIP(ip) != nil {
			serving.hosts[ip] = upgrade.Warning
		}
		primaryRange, _, _ := strings.Cut(flags["service-cluster-ip-range"], ",")
		if services, err := netip.ParsePrefix(primaryRange); err == nil {
			serving.hosts[services.Masked().Addr().Next().String()] = upgrade.Warning
		}
	}
	kubelet := newKeyPairUse(server, "kube-apiserver's kubelet client", "kubelet-client-certificate", "kubelet-client-key", clientAuth, "")
	kubelet.caPath = kubeletCAPath
	proxy := newKeyPairUse(server, "kube-apiserver's front-proxy client", "proxy-client-cert-file", "proxy-client-key-file", clientAuth, "")
	proxy.caPath, proxy.subjectSeverity = server.resolveFlag("requestheader-client-ca-file"), upgrade.Critical
	proxy.commonNames = strings.FieldsFunc(flags["requestheader-allowed-names"], func(r rune) bool { return r == ',' })
	return []certificateUse{serving, kubelet, proxy}
}

// listEtcdUses covers both ends of the apiserver's connection to etcd, and the peer connections. Either pod may be nil.
func listEtcdUses(server, member *staticPod) []certificateUse {
	client := newKeyPairUse(server, "kube-apiserver's etcd client", "etcd-certfile", "etcd-keyfile", clientAuth, LayerDatastore)
	if member == nil {
		return []certificateUse{client}
	}
	serving := newKeyPairUse(member, "etcd's client listener", "cert-file", "key-file", serverAuth, LayerDatastore)
	advertised := member.parseURLFlag("advertise-client-urls")
	for _, u := range advertised {
		serving.hosts[u.Hostname()] = upgrade.Warning
	}
	memberURLs := slices.Concat(advertised, member.parseURLFlag("listen-client-urls"))
	for _, endpoint := range server.parseURLFlag("etcd-servers") {
		if slices.ContainsFunc(memberURLs, func(u *url.URL) bool { return u.Host == endpoint.Host }) {
			serving.hosts[endpoint.Hostname()] = upgrade.Critical
			serving.caPath, client.caPath = server.resolveFlag("etcd-cafile"), member.resolveFlag("trusted-ca-file")
		}
	}

	peer := newKeyPairUse(member, "etcd's peer connections", "peer-cert-file", "peer-key-file", serverAuth, LayerDatastore)
	if parsePodFlags(member.pod)["peer-client-cert-file"] == "" {
		peer.usages = slices.Concat(serverAuth, clientAuth)
	}
	peer.caPath = member.resolveFlag("peer-trusted-ca-file")
	for _, u := range member.parseURLFlag("initial-advertise-peer-urls") {
		peer.hosts[u.Hostname()] = upgrade.Warning // The member list may have a newer peer URL.
	}
	uses := []certificateUse{client, serving, peer}
	if ca := member.resolveFlag("trusted-ca-file"); ca != "" {
		base := path.Join(path.Dir(ca), "healthcheck-client")
		uses = append(uses, certificateUse{
			consumer: "etcd's health-check client", certificatePath: base + ".crt", keyPath: base + ".key",
			optional: true, usages: clientAuth, caPath: ca, maxSeverity: upgrade.Warning,
		})
	}
	return uses
}

// sourcePath returns the file that a finding about the use names.
func (u certificateUse) sourcePath() string { return cmp.Or(u.kubeconfigPath, u.certificatePath) }
