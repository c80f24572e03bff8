package rotate

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/discovery"
	"k8s.io/client-go/metadata"
	"k8s.io/client-go/rest"

	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/internal/steputil"
	"github.com/quorate-go/quorate/upgrade"
)

const (
	maxConcurrentRewrites = 32
	// rewriteBatchDuration is how long one action keeps starting requests. The step then scans again.
	rewriteBatchDuration = 2 * time.Minute
	rewriteTimeout       = 6 * time.Hour
	// maxStalledRewrites is the number of consecutive attempts without progress after which the step fails.
	maxStalledRewrites = 8
	defaultEtcdQuota   = 2 << 30
)

// newRewriteStep returns the step that has the apiserver store each stale value again. It is done when a scan finds none.
func (r Rotation) newRewriteStep() upgrade.Step {
	next := func(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
		action := upgrade.Action{ID: rewriteAction, Summary: rewriteStepName, Repeatable: true, PointOfNoReturn: true, Timeout: convergeTimeout}
		if s.Planning {
			return upgrade.Do(action), nil
		}
		plan, err := r.loadEncryptionPlan(ctx)
		if err != nil {
			return upgrade.Decision{}, err
		}
		stale, err := r.scanStaleValues(ctx, plan)
		if err != nil || len(stale.keys) == 0 {
			return upgrade.Done("none of %d stored values depends on the retired key", stale.scannedCount), err
		}
		last, _ := s.Attempt(rewriteAction)
		if action.Memo, err = recordProgress(last, stale); err != nil {
			return upgrade.Decision{}, err
		}
		action.Summary = fmt.Sprintf("re-encrypt %d objects", len(stale.keys))
		action.Run = func(ctx context.Context) error { return stale.store.node.rewriteObjects(ctx, stale.keys) }
		return upgrade.Do(action), stale.checkQuota()
	}
	return steputil.NewStep(steputil.StepSpec{Name: rewriteStepName, Next: next, AfterChange: true, Timeout: rewriteTimeout, ObserveTimeout: time.Hour})
}

// recordProgress returns the memo of the next attempt, or an error if maxStalledRewrites attempts have left the same count.
func recordProgress(last upgrade.Attempt, stale staleValues) (map[string]string, error) {
	count, stalledCount := strconv.Itoa(len(stale.keys)), 0
	if last.Memo[countMemo] == count {
		stalledCount, _ = strconv.Atoi(last.Memo[stalledMemo])
		stalledCount++
	}
	if stalledCount < maxStalledRewrites {
		return map[string]string{countMemo: count, stalledMemo: strconv.Itoa(stalledCount)}, nil
	}
	cause := "the apiserver did not store them again"
	if last.Err != nil {
		cause = last.Err.Message
	}
	return nil, upgrade.Errorf(upgrade.Failed, ReasonCredentialInUse, "could not re-encrypt %s: %s", stale, cause).
		WithHint("allow updates of these objects in admission webhooks and policies, or delete them; then run again")
}

// checkQuota returns an error unless every member has room for a second revision of the values.
func (v staleValues) checkQuota() error {
	for _, m := range v.store.health.Members {
		// A bbolt page is half full after a split.
		if quota := cmp.Or(m.Quota, defaultEtcdQuota); m.DBSizeInUse+2*v.size > quota {
			return upgrade.Errorf(upgrade.Failed, etcdutil.ReasonQuotaLow, "etcd member %s uses %d of its quota of %d bytes, "+
				"and re-encrypting needs up to %d more", m.Name, m.DBSizeInUse, quota, 2*v.size).
				WithHint("raise --quota-backend-bytes, or wait for the next compaction; then run again")
		}
	}
	return nil
}

// rewriteObjects sends an empty patch for each key. The apiserver stores an unchanged object again if it had to decrypt
// it with another key than the first. Unlike an update, a patch needs no read and cannot overwrite a concurrent change.
func (n keyNode) rewriteObjects(ctx context.Context, keys []string) error {
	resources, err := discoverResources(ctx, n.Client.Discovery())
	if err != nil {
		return err
	}
	client, closeClient, err := newMetadataClient(n.Config)
	if err != nil {
		return err
	}
	defer closeClient()
	var group errgroup.Group // It keeps the first error, and does not cancel the other requests.
	group.SetLimit(maxConcurrentRewrites)
	for deadline := time.Now().Add(rewriteBatchDuration); len(keys) > 0 && time.Now().Before(deadline) && ctx.Err() == nil; keys = keys[1:] {
		key := keys[0]
		group.Go(func() error {
			resource, namespace, name, err := resources.parseKey(key)
			if err == nil {
				_, err = client.Resource(resource).Namespace(namespace).Patch(ctx, name, types.MergePatchType, []byte("{}"), metav1.PatchOptions{})
			}
			if err != nil && !apierrors.IsNotFound(err) {
				return fmt.Errorf("%s: %w", key, err)
			}
			return nil
		})
	}
	return group.Wait()
}

// newMetadataClient returns a client that reuses its connections until closeClient is called.
func newMetadataClient(config *rest.Config) (client metadata.Interface, closeClient func(), err error) {
	config = rest.CopyConfig(config)
	config.QPS, config.WarningHandler = -1, rest.NoWarnings{}
	tlsConfig, err := rest.TLSConfigFor(config)
	if err != nil {
		return nil, nil, err
	}
	transport := &http.Transport{DialContext: config.Dial, TLSClientConfig: tlsConfig, MaxIdleConnsPerHost: maxConcurrentRewrites}
	authenticated, err := rest.HTTPWrappersForConfig(config, transport)
	if err != nil {
		return nil, nil, err
	}
	client, err = metadata.NewForConfigAndClient(config, &http.Client{Transport: authenticated, Timeout: time.Minute})
	return client, transport.CloseIdleConnections, err
}

// resourceIndex holds the served resources by their prefix in etcd.
type resourceIndex map[string]schema.GroupVersionResource

// legacyKeyPrefixes are the built-in resources whose prefix in etcd is not their name.
var legacyKeyPrefixes = map[string]string{
	"replicationcontrollers": "controllers", "endpoints": "services/endpoints", "nodes": "minions",
	"services": "services/specs", "ingresses": "ingress",
}

// discoverResources indexes each resource as GROUP/RESOURCE, like a custom resource, and by its name, like a built-in one.
// Discovery lists the built-in groups first. An aggregated API that is down stores nothing in this etcd.
func discoverResources(ctx context.Context, client discovery.DiscoveryInterface) (resourceIndex, error) {
	lists, err := client.ServerPreferredResources()
	if err != nil && !discovery.IsGroupDiscoveryFailedError(err) {
		return nil, fmt.Errorf("discover the API resources: %w", err)
	}
	index := resourceIndex{}
	for _, list := range lists {
		version, _ := schema.ParseGroupVersion(list.GroupVersion)
		for _, resource := range list.APIResources {
			for _, prefix := range []string{version.Group + "/" + resource.Name, cmp.Or(legacyKeyPrefixes[resource.Name], resource.Name)} {
				if _, isTaken := index[prefix]; !isTaken && slices.Contains(resource.Verbs, "patch") {
					index[prefix] = version.WithResource(resource.Name)
				}
			}
		}
	}
	return index, ctx.Err()
}

// parseKey splits a key of the form PREFIX/[NAMESPACE/]NAME, where PREFIX has one or two segments.
func (index resourceIndex) parseKey(key string) (resource schema.GroupVersionResource, namespace, name string, err error) {
	segments := strings.Split(key, "/")
	for length := min(2, len(segments)-1); length > 0; length-- {
		if resource, isServed := index[strings.Join(segments[:length], "/")]; isServed {
			last := len(segments) - 1
			return resource, strings.Join(segments[length:last], "/"), segments[last], nil
		}
	}
	return resource, "", "", errors.New("the apiserver serves no resource for this key")
}
