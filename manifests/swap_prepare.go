package manifests

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"path"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
)

// prepare pulls the images, and then copies the original and target manifests to the backup directory.
// From then on the swap reads only those copies and never calls Replacement.New, so a resumed run has the same target.
func (w Swap) prepare(ctx context.Context, r runtimeClient, s upgrade.State) (upgrade.Decision, error) {
	pods, dir, err := w.planChanges(ctx)
	if err != nil {
		return upgrade.Decision{}, err
	}
	if len(pods) == 0 {
		return upgrade.Done("the manifests are already up to date"), nil
	}
	running, err := r.listPods(ctx, "")
	if err != nil {
		return upgrade.Decision{}, err
	}
	memo := map[string]string{memoNodeName: dir.NodeName(running)}
	for _, p := range pods {
		memo[p.Name] = p.original.SHA256() + " " + p.target.SHA256() + " " + path.Base(p.path)
	}
	if d, err := w.newPullStep(pods).Next(ctx, s); err != nil || !d.IsDone() {
		return d, err
	}
	return upgrade.Do(upgrade.Action{
		ID: actionBackUp, Summary: "back up the manifests to " + w.runDir(s), Memo: memo, Repeatable: true,
		Run: func(ctx context.Context) error { return classifyWriteError(w.writeBackups(ctx, r.node.Host, s, pods)) },
	}), nil
}

// newPullStep includes the original images, because a rollback needs them.
func (w Swap) newPullStep(pods []*swapPod) Pull {
	pull := Pull{Node: w.Node, NeverPull: w.NeverPull}
	for _, p := range pods {
		pull.Images = slices.Concat(pull.Images, p.original.Images(), p.target.Images())
	}
	return pull
}

// planChanges validates the swap against the manifest directory, and returns the pods that must be restarted.
func (w Swap) planChanges(ctx context.Context) ([]*swapPod, Dir, error) {
	node := w.Node.withDefaults()
	if err := w.validate(node.ManifestDir); err != nil {
		return nil, Dir{}, err
	}
	dir, err := ObserveDir(ctx, node)
	if err != nil {
		return nil, dir, err
	}
	var pods []*swapPod
	for _, replacement := range w.Pods {
		file, err := dir.Find(replacement.Name)
		if err != nil {
			return nil, dir, err
		}
		p := &swapPod{Replacement: replacement, path: file.Path, original: file.Manifest}
		if p.target, err = p.buildTarget(); err != nil {
			return nil, dir, err
		}
		if p.target.Equivalent(p.original) && !p.Restart {
			continue
		}
		if file.isSymlink {
			return nil, dir, upgrade.BadInput("the manifest is a symbolic link, which a swap would replace with a regular file").
				On(file.Path)
		}
		pods = append(pods, p)
	}
	return pods, dir, nil
}

func (w Swap) validate(manifestDir string) error {
	if len(w.Pods) == 0 {
		return upgrade.BadInput("Swap.Pods must not be empty")
	}
	if !path.IsAbs(w.BackupDir) || containsPath(manifestDir, w.BackupDir) {
		return upgrade.BadInput("Swap.BackupDir must be an absolute path outside %s, got %q", manifestDir, w.BackupDir)
	}
	for i, p := range w.Pods {
		if p.New == nil && !p.Restart {
			return upgrade.BadInput("Swap.Pods[%d].New is required for pod %q, because Restart is false", i, p.Name)
		}
		if slices.ContainsFunc(w.Pods[:i], func(other Replacement) bool { return other.Name == p.Name }) {
			return upgrade.BadInput("Swap.Pods[%d].Name must be unique, got %q twice", i, p.Name)
		}
	}
	return nil
}

// containsPath reports whether child is parent or a path below it.
func containsPath(parent, child string) bool {
	return strings.HasPrefix(path.Clean(child)+"/", strings.TrimSuffix(path.Clean(parent), "/")+"/")
}

// buildTarget calls p.New and validates its result.
func (p *swapPod) buildTarget() (target Manifest, err error) {
	if target = p.original; p.New != nil {
		target, err = p.New(p.original)
	}
	if err == nil && target.interimID() != "" { // An abandoned run left its annotation in the original.
		target, err = target.withInterimID("")
	}
	if _, ok := errors.AsType[*upgrade.Error](err); ok {
		cause := upgrade.AsError(err)
		return target, &upgrade.Error{
			Class: cause.Class, Reason: cause.Reason, Hint: cause.Hint,
			Subject: "the new manifest of " + p.Name, Cause: err, NotApplied: true,
		}
	}
	switch {
	case err != nil:
		return target, upgrade.Invalidf(ReasonManifestInvalid, "the new manifest of %s: %w", p.Name, err)
	case target.key() != p.original.key():
		return target, upgrade.Invalidf(ReasonManifestInvalid, "the new manifest defines pod %s, expected %s",
			target.key(), p.original.key())
	case p.Check == nil && !target.hasProbe(func(*corev1.Probe) bool { return true }):
		return target, upgrade.Invalidf(ReasonNoHealthCheck, "the new manifest of %s has no probe, so its health cannot be verified",
			p.Name).WithHint("add a probe, or set Replacement.Check")
	}
	return target, nil
}

func (w Swap) runDir(s upgrade.State) string { return path.Join(w.BackupDir, s.RunID) }

func (w Swap) formatBackupPath(s upgrade.State, podName, digest string) string {
	return path.Join(w.runDir(s), fmt.Sprintf(backupFileFormat, podName, digest))
}

// writeBackups writes the copies concurrently, because each write over SSH takes about 50 ms.
func (w Swap) writeBackups(ctx context.Context, h host.Host, s upgrade.State, pods []*swapPod) error {
	if err := h.MkdirAll(ctx, w.runDir(s)); err != nil {
		return err
	}
	var copies []Manifest
	for _, p := range pods {
		copies = append(copies, p.original)
		if !p.isRestartOnly() { // Both copies would have the same path, and two writers of one path conflict.
			copies = append(copies, p.target)
		}
	}
	return cmp.Or(runConcurrently(copies, func(m Manifest) error {
		return h.WriteFile(ctx, w.formatBackupPath(s, m.pod.Name, m.SHA256()), bytes.NewReader(m.data), host.WriteOptions{})
	})...)
}

// readBackup returns the copy of the pod's manifest that has the given SHA-256 digest.
func (w Swap) readBackup(ctx context.Context, h host.Host, s upgrade.State, podName, digest string) (Manifest, error) {
	file := w.formatBackupPath(s, podName, digest)
	data, err := host.ReadFile(ctx, h, file, MaxSize)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return Manifest{}, err
	}
	m, _ := decodeAndValidate(data) // Only the digest counts: the release that saved the copy may have validated less.
	if m.data == nil || m.SHA256() != digest {
		return m, upgrade.Errorf(upgrade.NeedsOperator, ReasonBackupDamaged, "the manifest backup is missing or does not have SHA-256 %s",
			digest).On(file).WithHint("restore the file, then run again")
	}
	return m, nil
}

// classifyWriteError makes an error of the node's file system fail the step. Any other error is retried.
func classifyWriteError(err error) error {
	if host.Answered(err) {
		return upgrade.Errorf(upgrade.Failed, ReasonWriteFailed, "%w", err).WithHint("check the free space and the permissions")
	}
	return err
}
