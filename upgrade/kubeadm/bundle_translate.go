package kubeadm

import (
	"cmp"
	"context"
	"crypto"
	"crypto/ecdsa"
	"crypto/rand"
	"crypto/rsa"
	"crypto/x509"
	"encoding/asn1"
	"maps"
	"net"
	"path"
	"regexp"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/tools/clientcmd"
	certutil "k8s.io/client-go/util/cert"
	"k8s.io/client-go/util/keyutil"

	"github.com/quorate-go/quorate/internal/pki"
	"github.com/quorate-go/quorate/internal/podflags"
	"github.com/quorate-go/quorate/manifests"
	"github.com/quorate-go/quorate/upgrade"
)

// A rebuilt node gets the files of the bundle's node, with that node's name and address replaced. Unlike a new rendering
// by kubeadm, that keeps the edits of the manifests, such as a flag for the encryption configuration.

// addressFlags are the flags that hold the node's own address. In any other flag an address is kept.
var addressFlags = []string{
	"advertise-address", "bind-address", "advertise-client-urls", "initial-advertise-peer-urls",
	"listen-client-urls", "listen-client-http-urls", "listen-peer-urls", "listen-metrics-urls",
}

var (
	ipv4Pattern = regexp.MustCompile(`\d+(\.\d+){3}`)
	ipv6Pattern = regexp.MustCompile(`[0-9a-fA-F]*(:[0-9a-fA-F]*){2,}`)
	// serverPattern matches the line of a kubeconfig that has the apiserver's URL.
	serverPattern = regexp.MustCompile(`(?m)^\s*server:.*$`)
	// machineSettingPattern matches the kubelet's flags and configuration lines that identify a machine.
	machineSettingPattern = regexp.MustCompile(`(?m)--(hostname-override|provider-id)=[^\s"]*|^providerID:.*$`)
)

// nodeIdentity is what distinguishes the files of two control-plane nodes.
type nodeIdentity struct {
	name, address string
	// overridesHostname means that the machine's host name is not name.
	overridesHostname bool
}

func (b bundle) getIdentity() nodeIdentity {
	address, _, _ := net.SplitHostPort(b.Node.Address)
	return nodeIdentity{name: b.Node.Name, address: address}
}

// replaceAddress replaces each occurrence of the IP address from in text.
func replaceAddress(text, from, to string) string {
	pattern := ipv4Pattern
	if strings.Contains(from, ":") {
		pattern = ipv6Pattern
	}
	return pattern.ReplaceAllStringFunc(text, func(address string) string {
		if address == from {
			return to
		}
		return address
	})
}

// parseControlPlaneManifest reports whether the named file is the manifest of a control-plane pod.
func (b bundle) parseControlPlaneManifest(name string) (manifests.Manifest, bool) {
	if path.Dir(name) != path.Clean(b.Node.ManifestDir) {
		return manifests.Manifest{}, false
	}
	m, err := manifests.Parse(b.files[name].content)
	return m, err == nil && slices.Contains(controlPlanePodNames, m.Pod().Name)
}

// translateConfiguration returns the bundle of the node to, but still with the certificates of b.
func (b bundle) translateConfiguration(to nodeIdentity) (bundle, error) {
	from, result := b.getIdentity(), b
	result.files = maps.Clone(b.files)
	result.Node.Name, result.Node.Address = to.name, replaceAddress(b.Node.Address, from.address, to.address)
	for name, file := range b.files {
		text := string(file.content)
		switch m, isControlPlane := b.parseControlPlaneManifest(name); {
		case isControlPlane:
			edited, err := m.Edit(func(pod *corev1.Pod) { translatePod(pod, from, to) })
			if err != nil {
				return result, err
			}
			text = string(edited.Bytes())
		case isKubeadmKubeconfig(name):
			text = serverPattern.ReplaceAllStringFunc(text, func(line string) string { return replaceAddress(line, from.address, to.address) })
		case path.Dir(name) == kubeletDirectory:
			text = replaceAddress(machineSettingPattern.ReplaceAllString(text, ""), from.address, to.address)
			if name == kubeletFlagsPath && to.overridesHostname {
				text = strings.Replace(text, `="`, `="--hostname-override=`+to.name+" ", 1)
			}
		}
		result.files[name] = bundleFile{[]byte(text), file.mode}
	}
	return result, nil
}

func isKubeadmKubeconfig(name string) bool {
	return path.Dir(name) == path.Dir(adminKubeconfigPath) && path.Ext(name) == ".conf"
}

func translatePod(pod *corev1.Pod, from, to nodeIdentity) {
	container, flags := findComponentContainer(pod), podflags.Parse(pod, pod.Name)
	for flag, value := range flags {
		if slices.Contains(addressFlags, flag) || flag == "etcd-servers" && !strings.Contains(value, ",") {
			setContainerFlag(container, flag, replaceAddress(value, from.address, to.address))
		}
	}
	for key, value := range pod.Annotations {
		if strings.HasPrefix(key, "kubeadm.kubernetes.io/") {
			pod.Annotations[key] = replaceAddress(value, from.address, to.address)
		}
	}
	for _, probe := range []*corev1.Probe{container.LivenessProbe, container.ReadinessProbe, container.StartupProbe} {
		if probe != nil && probe.HTTPGet != nil && probe.HTTPGet.Host == from.address {
			probe.HTTPGet.Host = to.address
		}
	}
	if pod.Name == etcd {
		setContainerFlag(container, "name", to.name)
		setInitialCluster(pod, to.name+"="+replaceAddress(flags["initial-advertise-peer-urls"], from.address, to.address))
	}
}

// reissueCredentials replaces the certificates of the node from, and their keys, with new ones for the node of b.
// Without the key of its CA a certificate is kept, unless it names the other node.
func (b *bundle) reissueCredentials(ctx context.Context, from nodeIdentity, now time.Time) error {
	files := bundleHost{bundle: b}
	var issuers []pki.Issuer
	var credentials []*pki.Credential
	for _, name := range slices.Sorted(maps.Keys(b.files)) {
		if base, isCertificate := strings.CutSuffix(name, ".crt"); isCertificate {
			if issuer, err := pki.LoadIssuer(ctx, files, base); err == nil {
				issuers = append(issuers, issuer)
				continue
			}
		} else if !isKubeadmKubeconfig(name) && name != kubeletClientPath {
			continue
		}
		// A file that is not a certificate with its key, such as a list of trusted CAs, is kept.
		if c, _ := pki.LoadCredential(ctx, files, name); c != nil && !c.Chain[0].IsCA {
			credentials = append(credentials, c)
		}
	}
	for _, c := range credentials {
		model, isChanged := translateCertificate(c, from, b.getIdentity())
		index := slices.IndexFunc(issuers, func(i pki.Issuer) bool { return c.Chain[0].CheckSignatureFrom(i.Certificate) == nil })
		if index >= 0 {
			if err := b.reissueCredential(c, model, issuers[index], now); err != nil {
				return err
			}
		} else if isChanged {
			return upgrade.Invalidf(ReasonKeyMismatch, "the certificate names %s, and the key of its CA is not available", from.name).
				On(c.Path).WithHint("with an external CA, give each node its own files, or use the bundle's node name and address")
		}
	}
	return nil
}

// translateCertificate returns the subject and names that c has on the node to, and whether they differ.
func translateCertificate(c *pki.Credential, from, to nodeIdentity) (model *x509.Certificate, isChanged bool) {
	model = new(*c.Chain[0])
	model.DNSNames, model.IPAddresses = slices.Clone(model.DNSNames), slices.Clone(model.IPAddresses)
	// Clients may still reach an apiserver by the old name or address, if that is the control-plane endpoint.
	keepsOldNames := path.Base(c.Path) == "apiserver.crt"
	if index := slices.Index(model.DNSNames, from.name); index >= 0 && !slices.Contains(model.DNSNames, to.name) {
		if model.DNSNames, isChanged = append(model.DNSNames, to.name), true; !keepsOldNames {
			model.DNSNames = slices.Delete(model.DNSNames, index, index+1)
		}
	}
	address := net.ParseIP(to.address)
	if index := slices.IndexFunc(model.IPAddresses, net.ParseIP(from.address).Equal); index >= 0 &&
		!slices.ContainsFunc(model.IPAddresses, address.Equal) {
		if model.IPAddresses, isChanged = append(model.IPAddresses, address), true; !keepsOldNames {
			model.IPAddresses = slices.Delete(model.IPAddresses, index, index+1)
		}
	}
	for _, prefix := range []string{"", "system:node:"} {
		if from.name != to.name && model.Subject.CommonName == prefix+from.name {
			model.Subject.CommonName, isChanged = prefix+to.name, true
			model.RawSubject, _ = asn1.Marshal(model.Subject.ToRDNSequence()) // The fields were decoded from ASN.1.
		}
	}
	return model, isChanged
}

// reissueCredential replaces the files of c with a certificate like model, for a new key of the same kind.
func (b *bundle) reissueCredential(c *pki.Credential, model *x509.Certificate, issuer pki.Issuer, now time.Time) (err error) {
	var key crypto.Signer
	switch old := c.PublicKey.(type) {
	case *ecdsa.PublicKey:
		key, err = ecdsa.GenerateKey(old.Curve, rand.Reader)
	case *rsa.PublicKey:
		key, err = rsa.GenerateKey(rand.Reader, old.N.BitLen())
	default:
		err = pki.NewUnreadableError(c.Path, "RSA or ECDSA key")
	}
	if err != nil {
		return err
	}
	leaf, err := issuer.Issue(model, key.Public(), now, model.NotAfter.Sub(model.NotBefore))
	if err != nil {
		return err
	}
	certificatePEM, certificateErr := certutil.EncodeCertificates(append([]*x509.Certificate{leaf}, c.Chain[1:]...)...)
	keyPEM, keyErr := keyutil.MarshalPrivateKeyToPEM(key)
	if err := cmp.Or(certificateErr, keyErr); err != nil {
		return err
	}
	content := slices.Concat(certificatePEM, keyPEM)
	if c.Kubeconfig != nil {
		user, _ := pki.SelectCurrentContext(c.Kubeconfig)
		user.ClientCertificateData, user.ClientKeyData, user.ClientKey = certificatePEM, keyPEM, ""
		content, err = clientcmd.Write(*c.Kubeconfig)
	} else if path.Ext(c.Path) == ".crt" {
		content, b.files[c.KeyPath()] = certificatePEM, bundleFile{keyPEM, b.files[c.KeyPath()].mode}
	}
	b.files[c.Path] = bundleFile{content, b.files[c.Path].mode}
	return err
}
