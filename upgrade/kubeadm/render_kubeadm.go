package kubeadm

import (
	"bytes"
	"context"
	"errors"
	"io/fs"
	"path"
	"slices"
	"strings"

	"golang.org/x/sync/errgroup"

	"github.com/quorate-go/quorate/manifests"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
)

// renderWithKubeadm renders pods and in.addons from config, in a scratch directory. It runs the phases concurrently.
func (n Node) renderWithKubeadm(
	ctx context.Context, s upgrade.State, in renderInputs, config []byte, pods []string,
) (output kubeadmOutput, err error) {
	if len(pods)+len(in.addons) == 0 {
		return output, nil
	}
	scratch := n.newScratchPath(s)
	alias, err := n.aliasExternalCA(ctx, getCertificatesDirectory(in.cluster), scratch)
	if err != nil {
		return output, err
	}
	output.pods = map[string]manifests.Manifest{}
	err = n.withScratchDirectory(ctx, scratch, map[string][]byte{initConfigFile: alias.applyToConfig(config)}, func() (err error) {
		if output.addons, err = n.runInitPhases(ctx, in, scratch, pods); err != nil {
			return err
		}
		for _, pod := range pods {
			phase, _ := getInitPhase(pod)
			text, err := host.ReadFile(ctx, n.host(), path.Join(scratch, phase, pod+".yaml"), manifests.MaxSize)
			if host.Answered(err) {
				return upgrade.Invalidf(ReasonKubeadmFailed, "kubeadm rendered no manifest for %s: %w", pod, err)
			} else if err != nil {
				return err
			}
			if output.pods[pod], err = manifests.Parse(alias.revertInManifest(text)); err != nil {
				return upgrade.AsError(err).On("the new manifest of " + pod).
					WithHint("check the patches, and the extra arguments and volumes in kubeadm-config")
			}
		}
		return nil
	})
	return output, err
}

// getInitPhase returns the phase of "kubeadm init" that writes the manifest of pod.
func getInitPhase(pod string) (phase, subphase string) {
	if pod == etcd {
		return etcd, "local"
	}
	return "control-plane", "all"
}

// runInitPhases writes the manifest of each pod to scratch/PHASE, and returns the printed objects of each add-on.
func (n Node) runInitPhases(ctx context.Context, in renderInputs, scratch string, pods []string) (map[string][]byte, error) {
	configFlag := "--config=" + path.Join(scratch, initConfigFile)
	subphases := map[string]string{}
	for _, pod := range pods {
		phase, subphase := getInitPhase(pod)
		subphases[phase] = subphase
	}
	group, ctx := errgroup.WithContext(ctx)
	printed := make([][]byte, len(in.addons))
	for i, addon := range in.addons {
		group.Go(func() (err error) {
			printed[i], err = in.kubeadm.run(ctx, upgrade.Invalid, nil, "init", "phase", "addon", addon, "--print-manifest", configFlag)
			return err
		})
	}
	for phase, subphase := range subphases {
		group.Go(func() error {
			directory := path.Join(scratch, phase)
			if err := n.host().MkdirAll(ctx, directory); err != nil {
				return err
			}
			env := []string{"KUBEADM_INIT_DRYRUN_DIR=" + directory}
			_, err := in.kubeadm.run(ctx, upgrade.Invalid, env, "init", "phase", phase, subphase, "--dry-run", configFlag)
			return err
		})
	}
	err := group.Wait()
	addons := map[string][]byte{}
	for i, addon := range in.addons {
		addons[addon] = printed[i]
	}
	return addons, err
}

// directoryAlias replaces the certificates directory with an empty one while kubeadm renders.
//
// If "kubeadm init" detects an external CA, it requires super-admin.conf. "kubeadm upgrade" does not, and
// "kubeadm join" never writes that file. The alias hides the external CA. The zero value changes nothing.
type directoryAlias struct{ actual, alias string }

// aliasExternalCA returns the zero alias unless the node has neither the CA's key nor super-admin.conf.
func (n Node) aliasExternalCA(ctx context.Context, certificatesDir, scratch string) (directoryAlias, error) {
	for _, file := range []string{path.Join(certificatesDir, "ca.key"), path.Join(path.Dir(adminKubeconfigPath), "super-admin.conf")} {
		if _, err := n.host().Stat(ctx, file); !errors.Is(err, fs.ErrNotExist) {
			return directoryAlias{}, err
		}
	}
	return directoryAlias{actual: certificatesDir, alias: path.Join(scratch, "pki")}, nil
}

func (a directoryAlias) applyToConfig(config []byte) []byte {
	if a.alias == "" {
		return config
	}
	if !bytes.Contains(config, []byte("\ncertificatesDir: ")) {
		config = slices.Concat(config, []byte("certificatesDir: "+a.actual+"\n"))
	}
	return bytes.ReplaceAll(config, []byte(a.actual), []byte(a.alias))
}

// revertInManifest restores the actual directory. It also clears the signing flags, as kubeadm does for an external CA.
func (a directoryAlias) revertInManifest(manifest []byte) []byte {
	if a.alias == "" {
		return manifest
	}
	return []byte(strings.NewReplacer(
		"--cluster-signing-cert-file="+path.Join(a.alias, "ca.crt"), "--cluster-signing-cert-file=",
		"--cluster-signing-key-file="+path.Join(a.alias, "ca.key"), "--cluster-signing-key-file=",
		a.alias, a.actual,
	).Replace(string(manifest)))
}
