package rotate

import (
	"context"
	"errors"
	"slices"
	"strings"

	"k8s.io/client-go/tools/clientcmd"

	"github.com/quorate-go/quorate/internal/pki"
	"github.com/quorate-go/quorate/upgrade/host"
)

// listSwitchChanges returns the changes that make the target CA the signer, and the issuer of every certificate.
func (r Rotation) listSwitchChanges(ctx context.Context, a authority) ([]change, error) {
	return r.collectLayoutChanges(ctx, a.credential, func(l caLayout) ([]change, error) {
		leaves, leavesErr := l.listLeafChanges(ctx, a)
		if !l.isControlPlane() {
			return leaves, leavesErr
		}
		pair, pairErr := l.listCAPairChanges(ctx, a)
		signer, signerErr := l.listSignerSwitchChanges(ctx, a)
		return slices.Concat(signer, pair, leaves), errors.Join(leavesErr, pairErr, signerErr)
	})
}

// listCAPairChanges returns the change after which kubeadm issues certificates from the target CA.
func (l caLayout) listCAPairChanges(ctx context.Context, a authority) ([]change, error) {
	bundlePEM, bundleErr := host.ReadFile(ctx, l.Host, l.caPath+".crt", pki.MaxFileSize)
	keyPEM, err := host.ReadFile(ctx, l.Host, l.caPath+".key", pki.MaxFileSize)
	if err := errors.Join(bundleErr, err); err != nil {
		return nil, err
	}
	if current, err := pki.ParseIssuer(l.caPath, bundlePEM, keyPEM); err == nil && isSameCA(a.target.Certificate)(current.Certificate) {
		return nil, nil
	}
	bundlePEM, err = bundleEdit(a.promoteTarget).applyToPEM(l.caPath+".crt", bundlePEM)
	return []change{{l.caPath + ".key", func(ctx context.Context) error {
		return pki.PublishPair(ctx, l.Host, l.caPath, bundlePEM, a.targetKeyPEM)
	}}}, err
}

// listLeafChanges returns a change for each certificate of the retiring CA, and for each that an interrupted
// [pki.PublishPair] has left with another key. It keeps the certificates of other issuers.
func (l caLayout) listLeafChanges(ctx context.Context, a authority) (changes []change, err error) {
	for _, leafPath := range l.leafPaths {
		c, err := pki.LoadCredential(ctx, l.Host, leafPath)
		if err != nil {
			return nil, err
		}
		if c != nil && (a.retiring.HasIssued(c.Chain[0]) || a.target.HasIssued(c.Chain[0]) && !c.MatchesKey()) {
			changes = append(changes, change{leafPath, func(ctx context.Context) error { return a.replaceLeaf(ctx, l.Host, c) }})
		}
	}
	return changes, nil
}

// replaceLeaf gives c a new key too, because whoever has copied the old CA's key may also have copied this one.
func (a authority) replaceLeaf(ctx context.Context, h host.Host, c *pki.Credential) error {
	now, err := pki.ReadClock(ctx, h)
	if err != nil {
		return err
	}
	chainPEM, keyPEM, err := a.reissue(c.Chain, now)
	if err != nil {
		return err
	}
	if base, isPair := strings.CutSuffix(c.Path, ".crt"); isPair {
		return pki.PublishPair(ctx, h, base, chainPEM, keyPEM)
	}
	file := pki.File{Path: c.Path, Previous: c.Content, Content: slices.Concat(chainPEM, keyPEM)}
	if c.Kubeconfig != nil {
		user, _ := pki.SelectCurrentContext(c.Kubeconfig)
		user.ClientCertificateData, user.ClientKeyData, user.ClientKey = chainPEM, keyPEM, ""
		if file.Content, err = clientcmd.Write(*c.Kubeconfig); err != nil {
			return err
		}
	}
	return pki.PublishFiles(ctx, h, []pki.File{file})
}
