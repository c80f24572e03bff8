package kubeadm

import (
	"cmp"
	"context"
	"fmt"

	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/internal/podflags"
	"github.com/quorate-go/quorate/manifests"
	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade"
)

func getImage(m manifests.Manifest, component string) string {
	return podflags.FindContainer(m.Pod(), component).Image
}

// inspectEtcd checks etcd's health through the apiserver's client configuration, and sets plan.Etcd.
// It deletes etcd from targets.target if the rendered image would downgrade the node's member.
func (n Node) inspectEtcd(ctx context.Context, plan *nodePlan, targets renderedTargets) (etcdutil.Health, error) {
	plan.Etcd.Etcd = parseEtcdFlags(targets.current[apiServer])
	_, health, err := n.observeEtcd(ctx, plan.Etcd.Etcd)
	if err == nil {
		err = health.Findings().Err()
	}
	target, isRendered := targets.target[etcd]
	if err != nil || !isRendered {
		return health, err
	}
	current := targets.current[etcd]
	if err := plan.Etcd.setMember(health, current); err != nil {
		return health, err
	}
	running, err := plan.getMemberVersion(health)
	if err != nil {
		return health, err
	}
	plan.Etcd.Series = running.Series().String()
	image := getImage(target, etcd)
	if image == getImage(current, etcd) {
		return health, nil
	}

	// Before the new image runs, only its tag indicates its version.
	tagVersion, err := skew.ParseEtcd(skew.ImageTag(image))
	if err != nil {
		tagVersion = n.Policy.KubeadmEtcd(n.To)
	}
	if tagVersion.Minor < running.Minor || !tagVersion.MinorOnly && !tagVersion.AtLeast(running) {
		delete(targets.target, etcd) // kubeadm does not downgrade etcd either.
		return health, nil
	}
	plan.Etcd.To = tagVersion.Release().String()
	if plan.Etcd.PatchImage, err = n.selectPatchImage(running, tagVersion, image); err != nil || !plan.patchesEtcd() {
		return health, err
	}
	patched, err := manifests.SetImage(plan.Etcd.PatchImage)(current)
	if err != nil {
		return health, err
	}
	plan.Etcd.PatchedDigest, plan.Images = patched.SHA256(), append(plan.Images, plan.Etcd.PatchImage)
	return health, nil
}

// selectPatchImage returns the image that a member must run between its running version and target.
// It returns "" if the member can be upgraded directly.
func (o Options) selectPatchImage(running, target skew.Version, targetImage string) (string, error) {
	if o.hop.hasPrevious && target.Minor > running.Minor+1 { // An earlier hop installs the minor version in between.
		running = skew.Version{Major: target.Major, Minor: target.Minor - 1}
	}
	requirement, ok := o.Policy.MinimumEtcdVersion(running)
	minimum := requirement.Version
	if !ok || target.Minor <= running.Minor || running.AtLeast(minimum) {
		return "", nil
	}
	defaultImage := fmt.Sprintf("%s:%d.%d.%d-0", getImageRepository(targetImage), minimum.Major, minimum.Minor, minimum.Patch)
	if tag, err := skew.ParseEtcd(skew.ImageTag(o.EtcdPatchImage)); err != nil || tag.Series() == running.Series() {
		return cmp.Or(o.EtcdPatchImage, defaultImage), nil
	}
	if o.hop.hasPrevious || o.isIntermediateHop() { // EtcdPatchImage is meant for another hop.
		return defaultImage, nil
	}
	return "", upgrade.BadInput("Options.EtcdPatchImage must be a patch version of etcd %s, got %s", running.Series(), o.EtcdPatchImage)
}
