package kubeadm

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"path"
	"slices"
	"strings"
	"time"

	certutil "k8s.io/client-go/util/cert"

	"github.com/quorate-go/quorate/internal/podflags"
	"github.com/quorate-go/quorate/internal/steputil"
	"github.com/quorate-go/quorate/manifests"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
)

// databaseTimeout bounds an operation that copies or reads etcd's whole database.
const databaseTimeout = 30 * time.Minute

// controlPlanePodNames are in stop order: each pod stops before the one that it is a client of.
var controlPlanePodNames = []string{controllerManager, scheduler, apiServer, etcd}

// inspectedNode is a node with the observations that the plan does not store.
type inspectedNode struct {
	restoreNode
	dir manifests.Dir
	// trustedCAs is the content of the apiserver's --client-ca-file.
	trustedCAs []byte
}

func (r Restore) newInspectStep() upgrade.Step {
	return steputil.NewStep(steputil.StepSpec{
		Name: r.formatInspectStepName(), ObserveTimeout: databaseTimeout,
		Next: func(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
			if s.Planning || s.Returned(recordAction) {
				plan, err := r.loadPlan(ctx, s)
				if err != nil {
					return upgrade.Decision{}, err
				}
				return upgrade.Done("%s", r.summarizePlan(plan)), nil
			}
			plan, err := r.inspectNodes(ctx)
			if err != nil {
				return upgrade.Decision{}, err
			}
			return upgrade.Do(newRecordAction(recordAction, "record the state of the nodes", plan)), nil
		},
	})
}

func (r Restore) summarizePlan(plan restorePlan) string {
	summary := "etcd is restored on " + plan.seed().Name
	if r.Rejoin {
		summary = "etcd has a quorum on " + plan.seed().Name
	}
	if joining := plan.selectNodes(func(n restoreNode) bool { return n.Name != plan.seed().Name && !n.IsMember }); len(joining) > 0 {
		summary += ", and is joined by " + strings.Join(listRestoreNames(joining), ", ")
	}
	return summary
}

func (r Restore) inspectCached(ctx context.Context, s upgrade.State) (restorePlan, error) {
	return observeCached(r.cache, s, "restore", 0, func() (restorePlan, error) { return r.inspectNodes(ctx) })
}

// inspectNodes computes the plan, and rejects a cluster that cannot or must not be restored. It changes nothing.
func (r Restore) inspectNodes(ctx context.Context) (plan restorePlan, err error) {
	machines := r.excludeFenced(r.ControlPlanes)
	nodes := make([]inspectedNode, len(machines))
	if err := forEachMachine(machines, func(m Machine) (err error) {
		nodes[slices.Index(listNames(machines), m.Name)], err = r.inspectMachine(ctx, m)
		return err
	}); err != nil {
		return plan, err
	}
	// The seed is an intact node if there is one, and preferably has data: fenced members know its address.
	slices.SortStableFunc(nodes, func(a, b inspectedNode) int { return b.rankAsSeed() - a.rankAsSeed() })
	if plan, err = r.inspectMembers(ctx, nodes); err != nil {
		return plan, err
	}
	if r.BeforeUpgrade {
		if plan.Upgrade, err = findRecordedUpgrade(ctx, nodes); err != nil {
			return plan, err
		}
	}
	plan.CADigests = listCertificateDigests(nodes[0].trustedCAs)
	for _, n := range nodes {
		plan.Nodes = append(plan.Nodes, n.restoreNode)
	}
	return plan, nil
}

func (n restoreNode) rankAsSeed() (rank int) {
	if !n.IsWiped {
		rank += 2
	}
	if n.HasData {
		rank++
	}
	return rank
}

// inspectMachine describes an intact node. For a wiped one, it sets only Node and IsWiped.
func (r Restore) inspectMachine(ctx context.Context, m Machine) (n inspectedNode, err error) {
	n.Node = r.newNode(m)
	isIntact, err := hasFile(ctx, m.Host, kubeletKubeconfigPath)
	switch {
	case errors.Is(err, fs.ErrPermission):
		return n, upgrade.Invalidf(ReasonNotControlPlane, "%w", err).WithHint("run as root on a kubeadm control-plane node")
	case err != nil && !host.Answered(err) && ctx.Err() == nil:
		return n, upgrade.Errorf(upgrade.Blocked, ReasonPeerDown,
			"the machine is unreachable; if it is lost, power it off and list it as fenced: %w", err)
	case err != nil:
		return n, err
	case !isIntact:
		n.IsWiped = true
		return n, nil
	}
	if n.Info, err = n.readKubeletPaths(ctx); err != nil {
		return n, err
	}
	if n.dir, n.ActivePods, err = n.observeManifests(ctx); err != nil {
		return n, err
	}
	pods, err := manifests.ObservePods(ctx, n.staticPods(n.Info))
	if err != nil {
		return n, err
	}
	if name := n.dir.NodeName(pods); name != "" && name != m.Name {
		return n, upgrade.Invalidf(ReasonWrongInventory, "Machine.Name is %q, but Host is the machine of node %q", m.Name, name)
	}
	if err := r.validateStateDir(n.Info.ManifestDir); err != nil {
		return n, err
	}
	err = n.describeFiles(ctx, m.Host)
	return n, err
}

// describeFiles sets the fields that follow from n.dir and from the node's data directory. files is the node itself,
// or the bundle from which it will be rebuilt.
func (n *inspectedNode) describeFiles(ctx context.Context, files host.Host) (err error) {
	pods := map[string]manifests.Manifest{}
	n.Images = map[string]string{}
	for _, name := range controlPlanePodNames {
		file, err := n.dir.Find(name)
		if errors.Is(err, manifests.ReasonManifestMissing) {
			return upgrade.AsError(err).WithHint("a restore needs stacked etcd and all four manifests; move the manifest back, " +
				"or have the node rebuilt by removing " + kubeletKubeconfigPath)
		} else if err != nil {
			return err
		}
		pods[name], n.Images[name] = file.Manifest, getImage(file.Manifest, name)
	}
	if err := n.describeMember(pods[etcd]); err != nil {
		return err
	}
	server := pods[apiServer]
	n.Info.Name, n.Info.Address, n.Etcd.TLS = n.Name, server.Pod().Annotations[addressAnnotation], parseEtcdFlags(server).TLS
	if n.Info.Address == "" {
		return upgrade.Invalidf(ReasonNotControlPlane, "the manifest has no annotation %s", addressAnnotation).On(apiServer)
	}
	n.EncryptionConfig = resolveFlagPath(server, "encryption-provider-config")
	if n.trustedCAs, err = host.ReadFile(ctx, files, resolveFlagPath(server, "client-ca-file"), maxFileSize); host.Answered(err) {
		return upgrade.Invalidf(ReasonNotControlPlane, "read the file of --client-ca-file: %w", err)
	} else if err != nil {
		return err
	}
	n.HasData, err = hasFile(ctx, n.host(), path.Join(n.DataDir, memberDirectory, "snap/db"))
	return err
}

// describeMember sets the fields that follow from etcd's manifest.
func (n *restoreNode) describeMember(m manifests.Manifest) error {
	flags, storage := podflags.Parse(m.Pod(), etcd), locateEtcdStorage(m)
	n.MemberName, n.PeerURL, n.DataDir = flags["name"], flags["initial-advertise-peer-urls"], storage.dataDirectory
	n.Etcd.Endpoints = strings.Split(flags["advertise-client-urls"], ",")
	_, forcesNewCluster := flags["force-new-cluster"]
	switch _, peerAddress := parseURLAddress(n.PeerURL); {
	case storage.configFile != "" || n.DataDir == "" || storage.walDirectory != path.Join(n.DataDir, memberDirectory, "wal"):
		return upgrade.BadInput("the manifest must have --data-dir in a hostPath volume, and neither --wal-dir nor --config-file").On(etcd)
	case n.MemberName == "" || peerAddress == "":
		return upgrade.BadInput("the manifest must have --name and one URL in --initial-advertise-peer-urls, got %q and %q",
			n.MemberName, n.PeerURL).On(etcd)
	case forcesNewCluster:
		return upgrade.BadInput("the manifest has --force-new-cluster, which would split the cluster at each restart").On(etcd).
			WithHint("remove the flag")
	}
	return nil
}

// resolveFlagPath returns the node's path of the file that a flag names, or "" if the flag is not set.
func resolveFlagPath(m manifests.Manifest, flag string) string {
	pod := m.Pod()
	value := podflags.Parse(pod, pod.Name)[flag]
	if value == "" {
		return ""
	}
	return resolveHostPath(pod, podflags.FindContainer(pod, pod.Name), value)
}

// checkSameCluster rejects a machine that trusts none of the CAs in expectedCAs.
func checkSameCluster(trustedCAs, expectedCAs []byte, expectedOwner string) error {
	if hasCommonItem(listCertificateDigests(trustedCAs), listCertificateDigests(expectedCAs)) {
		return nil
	}
	return upgrade.Invalidf(ReasonWrongInventory, "the machine has another cluster CA than %s", expectedOwner).
		WithHint("correct the list of machines, or wipe this one with kubeadm reset")
}

// listCertificateDigests returns the SHA-256 of each PEM certificate in data, which may start with other bytes.
func listCertificateDigests(data []byte) (digests []string) {
	certificates, _ := certutil.ParseCertsPEM(data[max(0, bytes.Index(data, []byte("-----BEGIN "))):])
	for _, certificate := range certificates {
		digests = append(digests, fmt.Sprintf("%x", sha256.Sum256(certificate.Raw)))
	}
	return digests
}

func hasCommonItem(a, b []string) bool {
	return slices.ContainsFunc(a, func(item string) bool { return slices.Contains(b, item) })
}

func hasFile(ctx context.Context, h host.Host, name string) (bool, error) {
	_, err := h.Stat(ctx, name)
	if errors.Is(err, fs.ErrNotExist) {
		return false, nil
	}
	return err == nil, err
}
