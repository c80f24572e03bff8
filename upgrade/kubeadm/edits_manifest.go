package kubeadm

import (
	"cmp"
	"fmt"
	"maps"
	"reflect"
	"regexp"
	"slices"
	"strings"

	"github.com/quorate-go/quorate/internal/podflags"
	"github.com/quorate-go/quorate/manifests"
	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade"
)

// interimAnnotation is left by an interrupted [manifests.Swap].
const interimAnnotation = "quorate.io/interim"

// manifestComparison finds the edits of one static pod.
//
// A setting is an edit if the node's value is neither the configured one nor kubeadm's default.
// If the node has the default, the configuration has changed since kubeadm last wrote the manifest, which is no edit.
type manifestComparison struct {
	component       string
	current, target manifests.Manifest
	record          keptEdits
	// etcdPatchImage is [Options.EtcdPatchImage], which an earlier run may have installed.
	etcdPatchImage string
	// renderDefaults returns the manifest without extra arguments, volumes, variables and patches.
	// It runs kubeadm, so it is called only if a setting differs.
	renderDefaults func() (manifests.Manifest, error)
}

func (c manifestComparison) findEdits() ([]edit, error) {
	current, err := c.readSettings(c.current)
	if err != nil {
		return nil, err
	}
	configured, err := c.readSettings(c.target)
	if err != nil {
		return nil, err
	}
	release := cmp.Or(podflags.ParseRevertVersion(c.current.Pod()), parseImageVersion(c.current, c.component))
	edits := slices.DeleteFunc(diffSettings(c.component, current, configured), func(e edit) bool {
		return isGeneratedByKubeadm(e, current, release) || c.isEquivalent(e)
	})
	return dropDefaults(edits, func() (settings, error) {
		defaults, err := c.renderDefaults()
		if err != nil {
			return nil, err
		}
		return c.readSettings(defaults)
	})
}

// dropDefaults removes each difference in which the node has kubeadm's default, and classifies the others.
func dropDefaults(edits []edit, readDefaults func() (settings, error)) ([]edit, error) {
	if len(edits) == 0 {
		return nil, nil
	}
	defaults, err := readDefaults()
	if err != nil {
		return nil, err
	}
	edits = slices.DeleteFunc(edits, func(e edit) bool { return reflect.DeepEqual(e.current, defaults[e.setting]) })
	for i, e := range edits {
		edits[i].isInherent, edits[i].unkeepableReason = isInherent(e), explainUnkeepable(e)
	}
	return edits, nil
}

func (c manifestComparison) readSettings(m manifests.Manifest) (settings, error) {
	document, err := parsePodDocument(m, c.component)
	if err != nil {
		return nil, err
	}
	all := document.readSettings()
	delete(all, annotationPrefix+interimAnnotation)
	if isUncommitted(m) {
		maps.DeleteFunc(all, func(name string, _ any) bool { return slices.Contains(reversibleSettings, name) })
	}
	image, target := getImage(m, c.component), getImage(c.target, c.component)
	if c.component == etcd && image == c.etcdPatchImage {
		image = target
	}
	all[imageSetting] = reduceImage(image, target)
	return all, nil
}

// reduceImage returns the part of image that is compared: only the repository if an upgrade to targetImage replaces
// the tag, and otherwise the whole reference.
func reduceImage(image, targetImage string) string {
	if hasReleaseTag(image) || !hasReleaseTag(targetImage) {
		return getImageRepository(image)
	}
	return image
}

// isEquivalent reports whether the edit has no semantic effect, such as an explicit default value.
func (c manifestComparison) isEquivalent(e edit) bool {
	edited, err := applyEdits(c.target, c.component, e)
	return err == nil && edited.Equivalent(c.target)
}

// applyEdits returns the target manifest with the node's value of each edit.
func applyEdits(target manifests.Manifest, component string, edits ...edit) (manifests.Manifest, error) {
	document, err := parsePodDocument(target, component)
	if err != nil {
		return target, err
	}
	for _, e := range edits {
		document.applyEdit(e)
	}
	return document.encode()
}

// mergeEdits resolves the pod's edits, and returns the target with those that are kept.
// A target without kept edits stays kubeadm's, byte for byte.
func (o Options) mergeEdits(c manifestComparison) (manifests.Manifest, []edit, error) {
	edits, err := c.findEdits()
	if err != nil {
		return c.target, nil, err
	}
	o.resolveEdits(edits, c.record)
	current, err := parsePodDocument(c.current, c.component)
	kept := listKeptEdits(edits, current)
	if err != nil || len(kept) == 0 {
		return c.target, edits, err
	}
	merged, err := applyEdits(c.target, c.component, kept...)
	if err != nil {
		return c.target, nil, upgrade.Invalidf(ReasonLocalEdit, "the manifest with the kept edits is not valid: %w", err).
			On(c.component).WithHint(editHint)
	}
	return merged, edits, nil
}

// listKeptEdits returns the kept edits. Environment variables keep the pod's order, because one can refer to earlier ones.
func listKeptEdits(edits []edit, current podDocument) []edit {
	indexOf := func(e edit) int {
		return slices.IndexFunc(asList(current.container["env"]), func(variable any) bool {
			return e.setting == envPrefix+getEntryName(variable)
		})
	}
	kept := slices.DeleteFunc(slices.Clone(edits), func(e edit) bool { return e.disposition != editKept })
	slices.SortStableFunc(kept, func(a, b edit) int { return indexOf(a) - indexOf(b) })
	return kept
}

// checkUnmergedEdits rejects a target that would lose an edit. It applies to the journal of a release whose [Render] did
// not detect edits.
func (o Options) checkUnmergedEdits(component string, current, target manifests.Manifest) error {
	_, edits, err := o.mergeEdits(manifestComparison{
		component: component, current: current, target: target, etcdPatchImage: o.EtcdPatchImage,
		renderDefaults: func() (manifests.Manifest, error) { return target, nil },
	})
	if index := slices.IndexFunc(edits, func(e edit) bool { return e.disposition != editDiscarded }); index >= 0 {
		return upgrade.Invalidf(ReasonLocalEdit, "%s", edits[index].describeDifference()).
			On(edits[index].name()).WithHint("start a new run, which can keep edits")
	}
	if err == nil && component == etcd {
		err = checkEtcdStorage(current, target)
	}
	return err
}

// isInherent reports whether kubeadm took the value from the environment or the timeouts of its
// init or join, neither of which is stored in the cluster.
func isInherent(e edit) bool {
	if name, ok := strings.CutPrefix(e.setting, envPrefix); ok {
		return isProxyVariable(name) && e.configured == nil
	}
	if e.setting != "startupProbe" || e.current == nil || e.configured == nil {
		return false
	}
	probe := maps.Clone(asObject(e.current))
	probe["failureThreshold"] = asObject(e.configured)["failureThreshold"]
	return reflect.DeepEqual(probe, e.configured)
}

func explainUnkeepable(e edit) string {
	switch {
	case e.setting == imageSetting && !isRepository(fmt.Sprint(e.current)):
		return "its tag or digest pins the old release"
	case e.name() == etcd+":--force-new-cluster" && !strings.HasSuffix(e.formatValue(e.current), "=false"):
		return "it removes the other members at every start"
	}
	return ""
}

// releaseTag matches the tags of Kubernetes and etcd releases.
var releaseTag = regexp.MustCompile(`^v?\d+\.\d+\.\d+(-(alpha|beta|rc)\.\d+)?(-\d+)?$`)

func hasReleaseTag(image string) bool {
	return !strings.Contains(image, "@") && releaseTag.MatchString(skew.ImageTag(image))
}

func getImageRepository(image string) string {
	name, _, _ := strings.Cut(image, "@")
	return strings.TrimSuffix(name, ":"+skew.ImageTag(image))
}

func isRepository(image string) bool { return image == getImageRepository(image) }
