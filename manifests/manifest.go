package manifests

import (
	"bytes"
	"cmp"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"reflect"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/apimachinery/pkg/util/json"
	"k8s.io/apimachinery/pkg/util/strategicpatch"
	utilyaml "k8s.io/apimachinery/pkg/util/yaml"
	kjson "sigs.k8s.io/json"
	"sigs.k8s.io/yaml"

	"github.com/quorate-go/quorate/upgrade"
)

// MaxSize is the kubelet's limit on a manifest, in bytes.
const MaxSize = 10 << 20

// Manifest is the text of a static pod. It is immutable.
type Manifest struct {
	data []byte
	json []byte
	pod  corev1.Pod
}

// Parse decodes YAML or JSON as the kubelet does, and rejects a manifest that the kubelet would reject or mishandle.
// It detects common mistakes, and does not implement all of the kubelet's validation.
func Parse(data []byte) (Manifest, error) {
	m, err := decodeAndValidate(data)
	if err != nil {
		return Manifest{}, err
	}
	return m, nil
}

// decodeAndValidate is like [Parse], but returns the manifest with the error if it decodes and fails validation.
func decodeAndValidate(data []byte) (Manifest, error) {
	if m, ok := validManifests.load(data); ok {
		return m, nil
	}
	m, err := decodeManifest(data)
	if err == nil {
		err = m.validate()
	}
	if err == nil {
		validManifests.store(m)
	}
	return m, err
}

func decodeManifest(data []byte) (m Manifest, err error) {
	if len(data) > MaxSize {
		return m, upgrade.Invalidf(ReasonManifestInvalid, "the manifest has %d bytes, which exceeds the kubelet's limit of %d",
			len(data), MaxSize)
	}
	m.data = slices.Clone(data)
	if m.json, err = utilyaml.ToJSON(m.data); err == nil {
		err = json.Unmarshal(m.json, &m.pod)
	}
	switch {
	case err != nil:
		return Manifest{}, upgrade.Invalidf(ReasonManifestInvalid, "cannot decode the manifest as a Pod: %w", err)
	case m.pod.APIVersion != "v1" || m.pod.Kind != "Pod":
		return Manifest{}, upgrade.Invalidf(ReasonManifestInvalid, "the manifest must be a v1 Pod, but apiVersion is %q and kind is %q",
			m.pod.APIVersion, m.pod.Kind)
	}
	return m, nil
}

func (m Manifest) validate() error {
	if m.pod.UID != "" {
		return upgrade.Invalidf(ReasonExplicitUID, "metadata.uid is set to %q, so the kubelet would not restart the pod for a changed flag",
			m.pod.UID).WithHint("remove metadata.uid")
	}
	if m.countDocuments() > 1 {
		return upgrade.Invalidf(ReasonManifestInvalid, "the manifest has several YAML documents, and the kubelet reads only the first")
	}
	if err := validatePod(&m.pod).ToAggregate(); err != nil {
		return upgrade.Invalidf(ReasonManifestInvalid, "%w", err)
	}
	return nil
}

// countDocuments counts the non-empty YAML documents, up to 2.
func (m Manifest) countDocuments() (n int) {
	for decoder := utilyaml.NewYAMLToJSONDecoder(bytes.NewReader(m.data)); n < 2; {
		var document any
		if err := decoder.Decode(&document); errors.Is(err, io.EOF) {
			break
		} else if err != nil || document != nil {
			n++
		}
	}
	return n
}

// Bytes returns the text, exactly as it was parsed.
func (m Manifest) Bytes() []byte { return slices.Clone(m.data) }

// SHA256 returns the hex digest of the text. It is not the kubelet's hash.
func (m Manifest) SHA256() string {
	sum := sha256.Sum256(m.data)
	return hex.EncodeToString(sum[:])
}

// Pod returns a copy of the pod, without defaults.
func (m Manifest) Pod() *corev1.Pod { return m.pod.DeepCopy() }

// Images returns the images of all the pod's containers.
func (m Manifest) Images() []string {
	var images []string
	for _, c := range slices.Concat(m.pod.Spec.InitContainers, m.pod.Spec.Containers) {
		images = append(images, c.Image)
	}
	return images
}

func (m Manifest) formatImages() string { return strings.Join(m.Images(), ", ") }

func (m Manifest) hasProbe(match func(*corev1.Probe) bool) bool {
	return slices.ContainsFunc(m.pod.Spec.Containers, func(c corev1.Container) bool {
		return slices.ContainsFunc(listProbes(&c), match)
	})
}

func (m Manifest) namespace() string { return cmp.Or(m.pod.Namespace, "default") }

func (m Manifest) key() string { return m.namespace() + "/" + m.pod.Name }

// Edit returns a copy of the manifest with the modifications that change makes to the pod.
// It preserves fields that this version of k8s.io/api does not know, but not comments.
func (m Manifest) Edit(change func(*corev1.Pod)) (Manifest, error) {
	pod := m.Pod()
	change(pod)
	before, errBefore := json.Marshal(m.pod)
	after, errAfter := json.Marshal(pod)
	patch, errPatch := strategicpatch.CreateTwoWayMergePatch(before, after, corev1.Pod{})
	merged, errMerge := strategicpatch.StrategicMergePatch(m.json, patch, corev1.Pod{})
	text, errText := yaml.JSONToYAML(merged)
	if err := cmp.Or(errBefore, errAfter, errPatch, errMerge, errText); err != nil {
		return Manifest{}, upgrade.Invalidf(ReasonManifestInvalid, "cannot apply the edit: %w", err)
	}
	return Parse(text)
}

// Equivalent reports whether two manifests define the same pod: they differ at most in formatting, comments, key order
// and explicit default values.
func (m Manifest) Equivalent(other Manifest) bool {
	return equality.Semantic.DeepEqual(applyDefaults(m.Pod()), applyDefaults(other.Pod())) &&
		reflect.DeepEqual(m.unknownFields(), other.unknownFields())
}

// unknownFields returns, by path, the values that decoding into a Pod drops.
func (m Manifest) unknownFields() map[string]any {
	var document any
	// Both decodings succeeded when the manifest was parsed.
	_ = json.Unmarshal(m.json, &document)
	strictErrs, _ := kjson.UnmarshalStrict(m.json, new(corev1.Pod), kjson.DisallowUnknownFields)
	unknown := map[string]any{}
	for _, err := range strictErrs {
		if field, ok := errors.AsType[kjson.FieldError](err); ok {
			unknown[field.FieldPath()] = nil
		}
	}
	var walk func(path string, value any)
	walk = func(path string, value any) {
		if _, ok := unknown[path]; ok {
			unknown[path] = value
			return
		}
		switch value := value.(type) {
		case map[string]any:
			for key, child := range value {
				walk(strings.TrimPrefix(path+"."+key, "."), child)
			}
		case []any:
			for i, child := range value {
				walk(fmt.Sprintf("%s[%d]", path, i), child)
			}
		}
	}
	walk("", document)
	return unknown
}
