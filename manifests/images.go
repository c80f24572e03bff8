package manifests

import (
	"context"
	"slices"
	"strings"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/quorate-go/quorate/upgrade"
)

const (
	pullTimeout      = 10 * time.Minute
	maxPullAttempts  = 3
	missingImageHint = "import the image into the node's container runtime, or fix the node's access to the registry"
)

// MissingImages returns the images that the node's runtime does not have, sorted and without duplicates.
func MissingImages(ctx context.Context, node Node, images ...string) ([]string, error) {
	return withRuntime(node, func(r runtimeClient) ([]string, error) {
		ctx, cancel := context.WithTimeout(ctx, runtimeTimeout)
		defer cancel()
		var missing []string
		for _, image := range slices.Compact(slices.Sorted(slices.Values(images))) {
			response, err := r.images.ImageStatus(ctx, &cri.ImageStatusRequest{Image: &cri.ImageSpec{Image: image}})
			if err != nil {
				return nil, r.newUnreachableError(err)
			}
			if response.GetImage() == nil {
				missing = append(missing, image)
			}
		}
		return missing, nil
	})
}

// Pull is a step that ensures that images are on a node. Like kubeadm, it pulls through the container runtime and
// passes no credentials. It fails after three failed pulls of one image.
type Pull struct {
	Node   Node
	Images []string
	// NeverPull makes a missing image an error instead of pulling it.
	NeverPull bool
}

// Name implements [upgrade.Step].
func (p Pull) Name() string { return pullPrefix + strings.Join(p.Images, ", ") }

// Timeout implements [upgrade.TimeoutProvider].
func (Pull) Timeout() time.Duration { return time.Hour }

// Next implements [upgrade.Step].
func (p Pull) Next(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	if index := slices.Index(p.Images, ""); index >= 0 {
		return upgrade.Decision{}, upgrade.BadInput("Pull.Images[%d] must not be empty", index)
	}
	missing, err := MissingImages(ctx, p.Node, p.Images...)
	if err != nil {
		return upgrade.Decision{}, err
	}
	if len(missing) == 0 {
		return upgrade.Done("the images are on the node"), nil
	}
	if p.NeverPull {
		return upgrade.Decision{}, upgrade.Invalidf(ReasonImageMissing, "images are not on the node, and NeverPull is set: %s",
			strings.Join(missing, ", ")).WithHint(missingImageHint)
	}
	image := missing[0]
	last, _ := s.Attempt(pullPrefix + image)
	if last.Failures >= maxPullAttempts && last.Err != nil && last.Err.Reason == ReasonImageMissing {
		return upgrade.Decision{}, upgrade.Errorf(upgrade.Failed, ReasonImageMissing, "%w", last.Err).WithHint(missingImageHint).Unapplied()
	}
	return upgrade.Do(upgrade.Action{
		ID: pullPrefix + image, Summary: "pull " + image, Repeatable: true, Timeout: pullTimeout,
		Run: func(ctx context.Context) error {
			return useRuntime(p.Node, func(r runtimeClient) error { return r.pullImage(ctx, image) })
		},
	}), nil
}

func (r runtimeClient) pullImage(ctx context.Context, image string) error {
	switch _, err := r.images.PullImage(ctx, &cri.PullImageRequest{Image: &cri.ImageSpec{Image: image}}); {
	case err == nil:
		return nil
	case status.Code(err) == codes.Unavailable:
		return upgrade.AsError(r.newUnreachableError(err)).Unapplied()
	default:
		return upgrade.Errorf(upgrade.Transient, ReasonImageMissing, "the image is not on the node, and the pull failed: %s",
			status.Convert(err).Message()).On(image).WithHint(missingImageHint).Unapplied()
	}
}
