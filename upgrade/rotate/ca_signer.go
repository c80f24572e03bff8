package rotate

import (
	"bytes"
	"context"
	"path"
	"regexp"

	"github.com/quorate-go/quorate/internal/pki"
	"github.com/quorate-go/quorate/internal/podflags"
	"github.com/quorate-go/quorate/manifests"
	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/kubeadm"
)

// kubeadm points the controller-manager's signer at ca.crt, but the signer fails on a file with two certificates.
// During a rotation it therefore reads signerFileName, which holds one CA and its key, and is replaced atomically.

// signerFlagPattern matches the flags of the default signer and of the specific ones. The group is "cert" or "key".
var signerFlagPattern = regexp.MustCompile(`^cluster-signing-(?:[a-z-]+-)?(cert|key)-file$`)

func (n node) getSignerPath() string { return path.Join(n.certificatesDir, signerFileName) }

// listSignerChanges returns the changes that create the signer's file with the old CA. They keep an existing file.
func (r Rotation) listSignerChanges(ctx context.Context, a authority) ([]change, error) {
	if a.credential != ClusterCA {
		return nil, nil
	}
	return collectChanges(r.ControlPlanes, func(m kubeadm.Machine) ([]change, error) {
		n, err := observeNode(ctx, m)
		if err != nil {
			return nil, err
		}
		content, err := readOptionalFile(ctx, m.Host, n.getSignerPath())
		if err != nil || bytes.Equal(content, a.targetPEM) || bytes.Equal(content, a.retiringPEM) {
			return nil, err
		}
		return []change{n.newSignerChange(a.retiringPEM)}, nil
	})
}

// listSignerSwitchChanges returns the change that puts the target CA into the signer's file, if that exists.
func (l caLayout) listSignerSwitchChanges(ctx context.Context, a authority) ([]change, error) {
	if a.credential != ClusterCA {
		return nil, nil
	}
	content, err := readOptionalFile(ctx, l.Host, l.getSignerPath())
	if content == nil || bytes.Equal(content, a.targetPEM) {
		return nil, err
	}
	return []change{l.newSignerChange(a.targetPEM)}, nil
}

func (n node) newSignerChange(content []byte) change {
	return change{n.getSignerPath(), func(ctx context.Context) error {
		return pki.CreateLike(ctx, n.Host, n.getSignerPath(), content, path.Join(n.certificatesDir, pki.ClusterCA+".key"))
	}}
}

// newSignerEdit returns the [kubeadm.Restart.Edit] that points the signer of m at its own file, or back at the CA's.
func newSignerEdit(m kubeadm.Machine, usesSignerFile bool) func(context.Context, skew.Component, manifests.Manifest) (manifests.Manifest, error) {
	return func(ctx context.Context, pod skew.Component, current manifests.Manifest) (manifests.Manifest, error) {
		if pod != skew.ControllerManager {
			return current, nil
		}
		n, err := observeNode(ctx, m)
		if err != nil {
			return current, err
		}
		return editSignerFlags(current, n.certificatesDir, usesSignerFile)
	}
}

// editSignerFlags edits the manifest's text, so that the opposite edit restores kubeadm's exact bytes.
func editSignerFlags(current manifests.Manifest, certificatesDir string, usesSignerFile bool) (manifests.Manifest, error) {
	text := current.Bytes()
	for name, value := range podflags.Parse(current.Pod(), controllerManager) {
		match := signerFlagPattern.FindStringSubmatch(name)
		if match == nil {
			continue
		}
		extension := map[string]string{"cert": ".crt", "key": ".key"}[match[1]]
		from, to := path.Join(certificatesDir, pki.ClusterCA+extension), path.Join(certificatesDir, signerFileName)
		if !usesSignerFile {
			from, to = to, from
		}
		if path.Clean(value) != from {
			continue
		}
		flag := []byte("--" + name + "=" + value)
		if !bytes.Contains(text, flag) {
			return current, upgrade.Invalidf(ReasonNotRotatable, "the manifest of %s must have the flag in the form %s", controllerManager, flag)
		}
		text = bytes.ReplaceAll(text, flag, []byte("--"+name+"="+to))
	}
	return manifests.Parse(text)
}

// listSignerRemovalChanges returns the changes that delete the signer's file. No manifest may refer to it.
func (r Rotation) listSignerRemovalChanges(ctx context.Context) ([]change, error) {
	return collectChanges(r.ControlPlanes, func(m kubeadm.Machine) ([]change, error) {
		n, err := observeNode(ctx, m)
		if err != nil {
			return nil, err
		}
		if content, err := readOptionalFile(ctx, m.Host, n.getSignerPath()); content == nil {
			return nil, err
		}
		for name, value := range n.flags[controllerManager] {
			if value == n.getSignerPath() {
				return nil, upgrade.Errorf(upgrade.Failed, ReasonCredentialInUse, "--%s of %s is still %s", name, controllerManager, value).
					WithHint("run the phase again")
			}
		}
		return []change{{n.getSignerPath(), func(ctx context.Context) error { return m.Host.RemoveAll(ctx, n.getSignerPath()) }}}, nil
	})
}
