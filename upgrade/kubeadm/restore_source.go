package kubeadm

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"regexp"
	"slices"
	"time"

	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/internal/steputil"
	"github.com/quorate-go/quorate/manifests"
	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
)

// sourceRecord is the memo of the step that verifies the snapshot.
type sourceRecord struct {
	// Node has the snapshot at Path. It is empty for this machine.
	Node     string `json:"node,omitempty"`
	Path     string `json:"path"`
	Digest   string `json:"digest"`
	Revision int64  `json:"revision"`
	// FencedMembers are the peer URLs of the snapshot's members that are not on the plan's nodes.
	FencedMembers []string `json:"fencedMembers,omitempty"`
	// ClusterID is the old ID if the restored cluster keeps it. It must not change if more nodes are fenced later.
	ClusterID etcdutil.ID `json:"clusterID,omitempty"`
	// ListsSeed means that one of the snapshot's members has the seed's peer URL.
	ListsSeed bool `json:"listsSeed,omitempty"`
}

// loadSourceRecord returns the zero value if the snapshot has not been verified yet.
func loadSourceRecord(s upgrade.State) (source sourceRecord, err error) {
	_, err = loadRecord(s.ForStep(verifySourceStepName), recordAction, &source)
	return source, err
}

// findHost returns the machine that has the snapshot.
func (source sourceRecord) findHost(plan restorePlan) (host.Host, error) {
	if source.Node == "" {
		return host.Local(), nil
	}
	if nodes := plan.selectNodes(func(n restoreNode) bool { return n.Name == source.Node }); len(nodes) > 0 {
		return nodes[0].host(), nil
	}
	return nil, upgrade.Invalidf(ReasonSourceUnusable, "the snapshot is on %s, which is fenced", source.Node)
}

// newExportStep returns the step that saves the output of WriteSnapshot on the seed, so that a resumed run restores
// the same data.
func (r Restore) newExportStep() upgrade.Step {
	describe := func(plan restorePlan) []upgrade.Action {
		return previewIf(r.WriteSnapshot != nil, "export "+r.Snapshot+" to "+plan.seed().Name)
	}
	return r.newStep(restoreStepSpec{
		name: exportStepName, timeout: databaseTimeout, preview: describe, undo: removeCopies, cleanup: removeCopies,
		next: func(_ context.Context, s upgrade.State, plan restorePlan) (upgrade.Decision, error) {
			switch {
			case r.WriteSnapshot == nil:
				return upgrade.Done("not needed"), nil
			case s.Returned(applyAction):
				return upgrade.Done("exported"), nil // The next step verifies the file.
			}
			return upgrade.Do(upgrade.Action{
				ID: applyAction, Summary: describe(plan)[0].Summary, Repeatable: true, Timeout: databaseTimeout,
				Run: func(ctx context.Context) error { return plan.seed().saveSnapshot(ctx, s, r.exportSnapshot) },
			}), nil
		},
	})
}

// exportSnapshot calls WriteSnapshot. An error without a class fails the step.
func (r Restore) exportSnapshot(ctx context.Context, output io.Writer) error {
	err := r.WriteSnapshot(ctx, output)
	if err != nil && ctx.Err() == nil && upgrade.AsError(err).Reason == upgrade.ReasonUnclassified {
		return upgrade.Errorf(upgrade.Failed, ReasonSourceUnusable, "%w", err).On(r.Snapshot)
	}
	return err
}

// saveSnapshot streams the output of write into snapshotFile in the node's work directory.
func (n restoreNode) saveSnapshot(ctx context.Context, s upgrade.State, write func(context.Context, io.Writer) error) error {
	if err := n.host().MkdirAll(ctx, n.workPath(s, "")); err != nil {
		return classifyWorkError(err)
	}
	reader, writer := io.Pipe()
	sourceErr := make(chan error, 1)
	go func() {
		err := write(ctx, writer)
		sourceErr <- err
		_ = writer.CloseWithError(err)
	}()
	err := n.host().WriteFile(ctx, n.workPath(s, snapshotFile), reader, host.WriteOptions{})
	select {
	case cause := <-sourceErr:
		if cause != nil {
			return steputil.WrapHookError(cause)
		}
	default: // The node has failed first.
		_ = reader.Close()
		<-sourceErr //nolint:errcheck // It is only a consequence of the node's error.
	}
	return classifyWorkError(err)
}

// classifyWorkError fails the step if the node has rejected an operation. A connection error is retried.
func classifyWorkError(err error) error {
	if host.Answered(err) {
		return upgrade.Errorf(upgrade.Failed, manifests.ReasonWriteFailed, "%w", err).WithHint("check the free space and the permissions")
	}
	return err
}

// removeCopies removes the work directories, which hold the cluster's Secrets, and the recovery pods that use them.
func removeCopies(_ context.Context, s upgrade.State, plan restorePlan) (upgrade.Decision, error) {
	if s.Returned(removeCopiesAction) {
		return upgrade.Done("no temporary copy of the data remains"), nil
	}
	return upgrade.Do(upgrade.Action{
		ID: removeCopiesAction, Summary: "remove the temporary copies of the data", Repeatable: true,
		Run: func(ctx context.Context) error {
			return forEachNode(plan.Nodes, func(_ int, n restoreNode) error {
				if err := n.removeRecoveryPod(ctx); err != nil {
					return err
				}
				return n.host().RemoveAll(ctx, n.workPath(s, ""))
			})
		},
	}), nil
}

func (r Restore) newVerifySourceStep() upgrade.Step {
	return r.newStep(restoreStepSpec{
		name: verifySourceStepName, timeout: databaseTimeout, observeTimeout: databaseTimeout,
		next: func(ctx context.Context, s upgrade.State, plan restorePlan) (upgrade.Decision, error) {
			if s.Planning && (r.Survivor || r.WriteSnapshot != nil) {
				return upgrade.Do(upgrade.Action{ID: recordAction, Summary: "verify the snapshot when it has been saved"}), nil
			}
			source, err := loadSourceRecord(s)
			if err == nil && !s.Returned(recordAction) {
				source, err = r.verifySource(ctx, s, plan)
			}
			switch {
			case err != nil:
				return upgrade.Decision{}, err
			case s.Planning: // A plan does not show the message of a step that is done.
				return upgrade.Do(upgrade.Action{ID: recordAction, Summary: r.describeLoss(plan, source)}), nil
			case s.Returned(recordAction):
				return upgrade.Done("%s", r.describeLoss(plan, source)), nil
			}
			return upgrade.Do(newRecordAction(recordAction, "record the snapshot's revision and digest", source)), nil
		},
	})
}

// locateSource returns a record with only Node and Path.
func (r Restore) locateSource(ctx context.Context, s upgrade.State, plan restorePlan) (sourceRecord, error) {
	switch {
	case r.Survivor:
		n, err := selectSurvivor(ctx, s, plan)
		return sourceRecord{Node: n.Name, Path: n.workPath(s, snapshotFile)}, err
	case r.BeforeUpgrade:
		return sourceRecord{Node: plan.Upgrade.Node, Path: plan.Upgrade.Snapshot}, nil
	case r.WriteSnapshot != nil:
		return sourceRecord{Node: plan.seed().Name, Path: plan.seed().workPath(s, snapshotFile)}, nil
	}
	return sourceRecord{Path: r.Snapshot}, nil
}

// verifySource reads the whole snapshot, and checks that the nodes can serve its data.
func (r Restore) verifySource(ctx context.Context, s upgrade.State, plan restorePlan) (sourceRecord, error) {
	source, err := r.locateSource(ctx, s, plan)
	if err != nil {
		return source, err
	}
	h, err := source.findHost(plan)
	if err != nil {
		return source, err
	}
	var scan snapshotScan
	content, err := etcdutil.InspectSnapshot(ctx, h, source.Path, scan.visit)
	if err != nil {
		return source, err
	}
	source.Digest, source.Revision = content.Digest, content.Revision
	source.ListsSeed = slices.ContainsFunc(content.Members, func(m etcdutil.Member) bool {
		return slices.Contains(m.PeerURLs, plan.seed().PeerURL)
	})
	if !scan.hasNamespaces {
		return source, upgrade.Invalidf(ReasonSourceUnusable, "the snapshot holds no Kubernetes cluster: it has no namespace kube-system").
			On(source.Path)
	}
	if !plan.HadQuorum { // Otherwise a member that only the snapshot lists is known to have been removed.
		if source.FencedMembers, err = r.selectFencedMembers(plan.Nodes, content.Members); err != nil {
			return source, err
		}
	}
	if len(plan.FencedMembers)+len(source.FencedMembers) > 0 {
		source.ClusterID = plan.ClusterID
	}
	nodesErr := forEachNode(plan.Nodes, func(_ int, n restoreNode) error {
		if err := checkEtcdImage(n.Images[etcd], content.ClusterVersion); err != nil || r.Survivor {
			return err
		}
		return r.checkEncryptionKeys(ctx, plan, n, scan.encryption)
	})
	if nodesErr != nil || r.Survivor || r.BeforeUpgrade { // These two sources come from the nodes themselves.
		return source, nodesErr
	}
	return source, scan.checkFitsCluster(plan, content.Members)
}

// checkFitsCluster rejects the snapshot of another cluster, or of a later Kubernetes minor version than any node's.
// A snapshot from before a CA rotation is recognised by its members.
func (u snapshotScan) checkFitsCluster(plan restorePlan, members []etcdutil.Member) error {
	hasMember, newestMinor := false, 0
	for _, n := range plan.Nodes {
		hasMember = hasMember || slices.ContainsFunc(members, func(m etcdutil.Member) bool { return slices.Contains(m.PeerURLs, n.PeerURL) })
		newestMinor = max(newestMinor, parseImageRelease(n.Images[apiServer]).Minor)
	}
	switch {
	case len(u.caDigests) > 0 && !hasMember && !hasCommonItem(u.caDigests, plan.CADigests):
		return upgrade.Invalidf(ReasonSourceUnusable, "the snapshot is of another cluster: its CA and its members differ from the nodes'").
			WithHint("choose a snapshot of this cluster")
	case newestMinor > 0 && u.version.Minor > newestMinor:
		return upgrade.Invalidf(ReasonSourceUnusable, "the snapshot is from Kubernetes %s, but the apiservers run 1.%d", u.version, newestMinor).
			WithHint("choose a snapshot from before that upgrade, or use the images of that release in the manifests")
	}
	return nil
}

// checkEtcdImage rejects an image that cannot start on data of clusterVersion.
func checkEtcdImage(image, clusterVersion string) error {
	binary := parseImageRelease(image)
	data, err := skew.ParseEtcd(clusterVersion)
	if err != nil || binary.Major != data.Major || binary.Minor == data.Minor || binary.Minor == data.Minor+1 {
		return nil
	}
	return upgrade.Invalidf(ReasonSourceUnusable, "the snapshot is from etcd %s, which %s cannot read", data.Series(), image).
		WithHint(fmt.Sprintf("use an image of etcd %s in the manifest, or choose another snapshot", data.Series()))
}

// describeLoss states what the restored data may lack.
func (r Restore) describeLoss(plan restorePlan, source sourceRecord) string {
	switch {
	case r.Survivor:
		return fmt.Sprintf("the data is that of %s at revision %d, the highest among the survivors; "+
			"writes that it had not learned to be committed are lost", source.Node, source.Revision)
	case plan.Upgrade != nil:
		return fmt.Sprintf("the data is at revision %d, from before the upgrade from %s to %s at %s; every later write is lost",
			source.Revision, plan.Upgrade.From, plan.Upgrade.To, plan.Upgrade.Started.UTC().Format(time.RFC3339))
	case plan.LastRevision > source.Revision:
		return fmt.Sprintf("the data is at revision %d, and the old cluster had reached revision %d; every write in between is lost",
			source.Revision, plan.LastRevision)
	}
	return fmt.Sprintf("the data is at revision %d; every later write is lost", source.Revision)
}

// kubernetesVersionPattern captures the release in the stored form of the ConfigMap kubeadm-config.
var kubernetesVersionPattern = regexp.MustCompile(`kubernetesVersion: (v[\d.]+)`)

// snapshotScan collects what identifies a snapshot's cluster, and the encryption keys that its current objects need.
type snapshotScan struct {
	encryption    encryptionUsage
	hasNamespaces bool
	// caDigests and version come from ConfigMaps. They are zero if those are encrypted.
	caDigests []string
	version   skew.Version
}

func (u *snapshotScan) visit(key, value []byte) {
	u.hasNamespaces = u.hasNamespaces || bytes.HasSuffix(key, []byte("/namespaces/kube-system"))
	if bytes.HasSuffix(key, []byte("/configmaps/kube-system/kube-root-ca.crt")) {
		u.caDigests = listCertificateDigests(value)
	} else if bytes.HasSuffix(key, []byte("/configmaps/kube-system/kubeadm-config")) {
		if match := kubernetesVersionPattern.FindSubmatch(value); match != nil {
			u.version, _ = skew.ParseKubernetes(string(match[1]))
		}
	}
	u.encryption.visit(key, value)
}
