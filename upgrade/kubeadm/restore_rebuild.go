package kubeadm

import (
	"bytes"
	"context"
	"maps"
	"net"
	"path"
	"regexp"
	"slices"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"

	"github.com/quorate-go/quorate/internal/pki"
	"github.com/quorate-go/quorate/manifests"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
)

// rebuildTimeout covers the generation of a dozen RSA keys for each node.
const rebuildTimeout = 5 * time.Minute

// routeSourcePattern captures the source address in the output of "ip route get".
var routeSourcePattern = regexp.MustCompile(`\ssrc (\S+)`)

// loadBundle returns the files from which wiped nodes are rebuilt: those of seed or, if it is wiped too, Restore.Bundle.
func (r Restore) loadBundle(ctx context.Context, seed restoreNode) (bundle, error) {
	switch {
	case seed.IsWiped && r.Bundle == nil:
		return bundle{}, upgrade.Invalidf(ReasonNotControlPlane, "no control-plane node has %s, and there is no bundle to rebuild one from",
			kubeletKubeconfigPath).WithHint("check the list of machines; for wiped or new ones, set Restore.Bundle")
	case seed.IsWiped:
		return decodeBundle(r.Bundle)
	}
	dir, _, err := seed.observeManifests(ctx)
	if err != nil {
		return bundle{}, err
	}
	return collectBundle(ctx, seed.host(), seed.Info, dir)
}

// describeWipedNodes describes each wiped node as it will be rebuilt.
func (r Restore) describeWipedNodes(ctx context.Context, nodes []inspectedNode) error {
	if !slices.ContainsFunc(nodes, func(n inspectedNode) bool { return n.IsWiped }) {
		return nil
	}
	source, err := r.loadBundle(ctx, nodes[0].restoreNode)
	if err != nil {
		return err
	}
	for i := range nodes {
		if n := &nodes[i]; n.IsWiped {
			if err := n.describeRebuild(ctx, source); err != nil {
				return wrapWithName(n.Name, err)
			}
		}
	}
	return nil
}

func (n *inspectedNode) describeRebuild(ctx context.Context, source bundle) error {
	n.Info = source.Node
	address, err := findNodeAddress(ctx, n.host(), source.getIdentity().address)
	if err != nil {
		return err
	}
	rebuilt, err := source.translateConfiguration(nodeIdentity{name: n.Name, address: address})
	if err != nil {
		return err
	}
	files := bundleHost{bundle: &rebuilt}
	if n.dir, err = manifests.ObserveDir(ctx, manifests.Node{Host: files, ManifestDir: n.Info.ManifestDir}); err != nil {
		return err
	}
	if err := n.describeFiles(ctx, files); err != nil {
		return err
	}
	server, _ := n.dir.Find(apiServer)
	if existing, err := readOptionalFile(ctx, n.host(), resolveFlagPath(server.Manifest, "client-ca-file")); err != nil {
		return err
	} else if existing != nil {
		return checkSameCluster(existing, n.trustedCAs, source.Node.Name)
	}
	return nil
}

// findNodeAddress returns the address from which the machine would reach peerAddress. It sends no packet.
func findNodeAddress(ctx context.Context, h host.Host, peerAddress string) (string, error) {
	output, err := h.Run(ctx, host.Command{Path: "ip", Args: []string{"route", "get", peerAddress}})
	if err != nil && !host.Answered(err) {
		return "", err
	}
	if match := routeSourcePattern.FindSubmatch(output); match != nil && net.ParseIP(string(match[1])) != nil {
		return string(match[1]), nil
	}
	return "", upgrade.BadInput("cannot determine the machine's address: `ip route get %s` printed %q (error: %v)",
		peerAddress, output, err).
		WithHint("install iproute2, and configure the machine's network")
}

func isWiped(n restoreNode) bool { return n.IsWiped }

func (r Restore) newRebuildStep() upgrade.Step {
	describe := func(nodes []restoreNode) []upgrade.Action {
		var names []string
		for _, n := range nodes {
			names = append(names, n.Name+" at "+n.Info.Address)
		}
		return previewIf(len(nodes) > 0, "write the PKI, the configuration and the stopped manifests of "+strings.Join(names, ", "))
	}
	return r.newStep(restoreStepSpec{
		name: rebuildStepName, preview: func(plan restorePlan) []upgrade.Action { return describe(plan.selectNodes(isWiped)) },
		next: func(ctx context.Context, _ upgrade.State, plan restorePlan) (upgrade.Decision, error) {
			var pending []restoreNode
			for _, n := range plan.selectNodes(isWiped) {
				if isRebuilt, err := hasFile(ctx, n.host(), kubeletKubeconfigPath); err != nil {
					return upgrade.Decision{}, wrapWithName(n.Name, err)
				} else if !isRebuilt {
					pending = append(pending, n)
				}
			}
			if len(pending) == 0 {
				return upgrade.Done("every node has its files"), nil
			}
			return upgrade.Do(upgrade.Action{
				ID: applyAction, Summary: describe(pending)[0].Summary, Repeatable: true, Timeout: rebuildTimeout,
				Run: func(ctx context.Context) error {
					source, err := r.loadBundle(ctx, plan.seed())
					if err != nil {
						return err
					}
					return upgrade.AfterChange(forEachNode(pending, func(_ int, n restoreNode) error { return n.rebuild(ctx, source) }))
				},
			}), nil
		},
	})
}

// rebuild writes the node's files, with its own name, address and certificates. The control-plane manifests go into
// stoppedDirectory. kubelet.conf comes last, so a node that has it is complete.
func (n restoreNode) rebuild(ctx context.Context, source bundle) error {
	now, err := pki.ReadClock(ctx, n.host())
	if err != nil {
		return err
	}
	hostname, err := n.host().Run(ctx, host.Command{Path: "uname", Args: []string{"-n"}})
	if err != nil {
		return classifyWorkError(err)
	}
	identity := bundle{bundleHeader: bundleHeader{Node: n.Info}}.getIdentity()
	identity.overridesHostname = !strings.EqualFold(strings.TrimSpace(string(hostname)), n.Name)
	rebuilt, err := source.translateConfiguration(identity)
	if err != nil {
		return err
	}
	if err := rebuilt.reissueCredentials(ctx, source.getIdentity(), now); err != nil {
		return err
	}
	kubeconfig, found := rebuilt.files[kubeletKubeconfigPath]
	if !found {
		return upgrade.BadInput("the bundle has no %s", kubeletKubeconfigPath)
	}
	delete(rebuilt.files, kubeletKubeconfigPath)
	if err := n.writeNodeFiles(ctx, rebuilt); err != nil {
		return classifyWorkError(err)
	}
	return classifyWorkError(n.host().WriteFile(ctx, kubeletKubeconfigPath, bytes.NewReader(kubeconfig.content), host.WriteOptions{}))
}

func (n restoreNode) writeNodeFiles(ctx context.Context, rebuilt bundle) error {
	// The kubelet rotates its certificate only if kubeletClientPath is a symbolic link.
	clientFile := path.Join(path.Dir(kubeletClientPath), "kubelet-client-restored.pem")
	targets, directories := map[string]bundleFile{}, map[string]bool{}
	for name, file := range rebuilt.files {
		if m, isControlPlane := rebuilt.parseControlPlaneManifest(name); isControlPlane {
			name = n.stoppedPath(path.Base(name))
			for _, volume := range m.Pod().Spec.Volumes {
				if source := volume.HostPath; source != nil && source.Type != nil && *source.Type == corev1.HostPathDirectory {
					directories[source.Path] = true
				}
			}
		} else if name == kubeletClientPath {
			name = clientFile
		}
		targets[name], directories[path.Dir(name)] = file, true
	}
	for _, directory := range slices.Sorted(maps.Keys(directories)) {
		if err := n.host().MkdirAll(ctx, directory); err != nil {
			return err
		}
	}
	var writes errgroup.Group
	writes.SetLimit(maxConcurrentWrites)
	for name, file := range targets {
		writes.Go(func() error {
			return n.host().WriteFile(ctx, name, bytes.NewReader(file.content), host.WriteOptions{Mode: file.mode})
		})
	}
	err := writes.Wait()
	if _, hasClientFile := targets[clientFile]; hasClientFile && err == nil {
		_, err = n.host().Run(ctx, host.Command{Path: "ln", Args: []string{"-sf", clientFile, kubeletClientPath}})
	}
	return err
}
