package rotate

import (
	"context"
	"crypto/x509"
	"errors"
	"path"
	"slices"

	"k8s.io/client-go/tools/clientcmd"
	certutil "k8s.io/client-go/util/cert"

	"github.com/quorate-go/quorate/internal/pki"
)

// bundleEdit returns the desired CAs of a bundle. It does not modify its argument.
type bundleEdit func(bundle []*x509.Certificate) []*x509.Certificate

// isSameCA compares keys, so that it also matches a CA certificate that was signed again to extend it.
func isSameCA(ca *x509.Certificate) func(*x509.Certificate) bool {
	return func(other *x509.Certificate) bool {
		return other.IsCA && slices.Equal(ca.RawSubjectPublicKeyInfo, other.RawSubjectPublicKeyInfo)
	}
}

// addTarget appends the target CA to a bundle that has the retiring one.
func (a authority) addTarget(bundle []*x509.Certificate) []*x509.Certificate {
	if slices.ContainsFunc(bundle, isSameCA(a.target.Certificate)) || !slices.ContainsFunc(bundle, isSameCA(a.retiring.Certificate)) {
		return bundle
	}
	return append(slices.Clip(bundle), a.target.Certificate)
}

// promoteTarget makes the target CA the first of the bundle, which is the one with which kubeadm signs.
func (a authority) promoteTarget(bundle []*x509.Certificate) []*x509.Certificate {
	return slices.Insert(slices.DeleteFunc(slices.Clone(bundle), a.target.Certificate.Equal), 0, a.target.Certificate)
}

// removeRetiring replaces the retiring CA with the target.
func (a authority) removeRetiring(bundle []*x509.Certificate) []*x509.Certificate {
	return slices.DeleteFunc(slices.Clone(a.addTarget(bundle)), isSameCA(a.retiring.Certificate))
}

// applyToPEM returns content itself if the edit changes nothing. name is used in errors.
func (edit bundleEdit) applyToPEM(name string, content []byte) ([]byte, error) {
	if len(content) == 0 {
		return content, nil
	}
	bundle, err := certutil.ParseCertsPEM(content)
	if err != nil {
		return nil, pki.NewUnreadableError(name, "CA certificate")
	}
	edited := edit(bundle)
	if slices.EqualFunc(bundle, edited, (*x509.Certificate).Equal) {
		return content, nil
	}
	return certutil.EncodeCertificates(edited...)
}

// applyToKubeconfig is like [bundleEdit.applyToPEM] for the embedded CAs of each cluster in a kubeconfig.
func (edit bundleEdit) applyToKubeconfig(name string, content []byte) ([]byte, error) {
	config, err := parseKubeconfig(name, content)
	if err != nil {
		return nil, err
	}
	isChanged := false
	for _, cluster := range config.Clusters {
		edited, err := edit.applyToPEM(name, cluster.CertificateAuthorityData)
		if err != nil {
			return nil, err
		}
		isChanged = isChanged || !slices.Equal(edited, cluster.CertificateAuthorityData)
		cluster.CertificateAuthorityData = edited
	}
	if !isChanged {
		return content, nil
	}
	return clientcmd.Write(*config)
}

// listBundleChanges returns the changes that apply edit to each bundle of the machine.
func (l caLayout) listBundleChanges(ctx context.Context, edit bundleEdit) (changes []change, err error) {
	for _, bundlePath := range l.bundlePaths {
		apply := edit.applyToPEM
		if path.Ext(bundlePath) == ".conf" {
			apply = edit.applyToKubeconfig
		}
		file := pki.File{Path: bundlePath}
		if file.Previous, err = readOptionalFile(ctx, l.Host, bundlePath); err != nil {
			return nil, err
		}
		if file.Content, err = apply(bundlePath, file.Previous); err != nil {
			return nil, err
		}
		if !slices.Equal(file.Content, file.Previous) {
			changes = append(changes, change{bundlePath, func(ctx context.Context) error {
				return pki.PublishFiles(ctx, l.Host, []pki.File{file})
			}})
		}
	}
	return changes, nil
}

// listEditChanges returns the changes that apply edit to the bundles on all machines, and to that for joining nodes.
func (r Rotation) listEditChanges(ctx context.Context, credential Credential, edit bundleEdit) ([]change, error) {
	files, filesErr := r.collectLayoutChanges(ctx, credential, func(l caLayout) ([]change, error) { return l.listBundleChanges(ctx, edit) })
	if credential != ClusterCA {
		return files, filesErr
	}
	objects, err := r.listConfigMapChanges(ctx, clusterInfo, edit.applyToKubeconfig)
	return append(files, objects...), errors.Join(filesErr, err)
}

func (r Rotation) listTrustChanges(ctx context.Context, a authority) ([]change, error) {
	return r.listEditChanges(ctx, a.credential, a.addTarget)
}

func (r Rotation) listDistrustChanges(ctx context.Context, a authority) ([]change, error) {
	return r.listEditChanges(ctx, a.credential, a.removeRetiring)
}
