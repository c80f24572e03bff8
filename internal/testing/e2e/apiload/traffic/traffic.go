// Package traffic sends reads, writes and watches to an apiserver without retries, and counts the failures.
package traffic

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/kubernetes/scheme"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/rest"
)

const (
	// Namespace holds the ConfigMaps that the generators write.
	Namespace = "apiload"

	requestInterval = 100 * time.Millisecond
	requestTimeout  = 30 * time.Second
	// watchSeconds ends each watch, so that new watches are opened throughout the load.
	watchSeconds     = 5
	maxFailureDetail = 20
	counterKey       = "counter"
)

// Report counts the requests of a [Generator].
type Report struct {
	// Reads, Writes and Watches count the successful requests. Events counts the writes that the watches delivered.
	Reads, Writes, Watches, Events int
	// FailureCount includes a read that misses an acknowledged write, and a watch that skips one.
	FailureCount int
	// FailuresByCode counts the failures by HTTP status. The key is 0 for a failure without a status.
	FailuresByCode map[int]int
	// Failures describes the first failures, with their times.
	Failures []string
	// MaxLatency is the duration of the slowest successful read or write.
	MaxLatency time.Duration
}

// Generator reads, writes and watches one existing ConfigMap, each up to ten times a second.
type Generator struct {
	name string

	mu     sync.Mutex
	client rest.Interface
	report Report
	// acknowledged has each counter value whose write has succeeded, and lastAcknowledged is the highest.
	acknowledged     map[int]bool
	lastAcknowledged int
}

// New returns a generator for the ConfigMap with the given name in [Namespace].
func New(config *rest.Config, name string) (*Generator, error) {
	g := &Generator{name: name, acknowledged: map[int]bool{}, report: Report{FailuresByCode: map[int]int{}}}
	return g, g.SetConfig(config)
}

// SetConfig makes later requests use config, on a new connection.
func (g *Generator) SetConfig(config *rest.Config) error {
	config = rest.CopyConfig(config)
	config.QPS = -1
	client, err := corev1client.NewForConfig(config)
	if err == nil {
		g.update(func() { g.client = client.RESTClient() })
	}
	return err
}

// Report returns the counts so far.
func (g *Generator) Report() (report Report) {
	g.update(func() {
		report = g.report
		report.FailuresByCode, report.Failures = maps.Clone(report.FailuresByCode), slices.Clone(report.Failures)
	})
	return report
}

// Run sends requests until ctx ends.
func (g *Generator) Run(ctx context.Context) {
	var group sync.WaitGroup
	var counter int
	var position watchPosition
	for operation, send := range map[string]func(context.Context) error{
		"read":  g.read,
		"write": func(ctx context.Context) error { counter++; return g.write(ctx, counter) },
		"watch": func(ctx context.Context) error { return g.watch(ctx, &position) },
	} {
		group.Go(func() {
			for ctx.Err() == nil {
				requestCtx, cancel := context.WithTimeout(ctx, requestTimeout)
				err := send(requestCtx)
				if cancel(); err != nil && ctx.Err() == nil {
					g.recordFailure(operation, err)
				}
				time.Sleep(requestInterval)
			}
		})
	}
	group.Wait()
}

func (g *Generator) update(change func()) {
	g.mu.Lock()
	defer g.mu.Unlock()
	change()
}

func (g *Generator) recordFailure(operation string, err error) {
	code := 0
	if status, ok := errors.AsType[*apierrors.StatusError](err); ok {
		code = int(status.ErrStatus.Code)
	}
	g.update(func() {
		g.report.FailureCount++
		g.report.FailuresByCode[code]++
		if len(g.report.Failures) < maxFailureDetail {
			g.report.Failures = append(g.report.Failures, fmt.Sprintf("%s %s: %v", time.Now().Format("15:04:05.000"), operation, err))
		}
	})
}

func (g *Generator) newRequest(verb string) (request *rest.Request) {
	g.update(func() { request = g.client.Verb(verb).Namespace(Namespace).Resource("configmaps").MaxRetries(0) })
	return request
}

func parseCounter(configMap *corev1.ConfigMap) int {
	counter, _ := strconv.Atoi(configMap.Data[counterKey]) // It is absent before the first write.
	return counter
}

func (g *Generator) read(ctx context.Context) error {
	var expected int
	g.update(func() { expected = g.lastAcknowledged })
	started, configMap := time.Now(), new(corev1.ConfigMap)
	if err := g.newRequest("GET").Name(g.name).Do(ctx).Into(configMap); err != nil {
		return err
	}
	if counter := parseCounter(configMap); counter < expected {
		return fmt.Errorf("the counter is %d after write %d was acknowledged", counter, expected)
	}
	g.update(func() {
		g.report.Reads, g.report.MaxLatency = g.report.Reads+1, max(g.report.MaxLatency, time.Since(started))
	})
	return nil
}

func (g *Generator) write(ctx context.Context, counter int) error {
	started := time.Now()
	err := g.newRequest("PATCH").SetHeader("Content-Type", string(types.MergePatchType)).Name(g.name).
		Body(fmt.Appendf(nil, `{"data":{%q:"%d"}}`, counterKey, counter)).Do(ctx).Error()
	if err != nil {
		return err
	}
	g.update(func() {
		g.acknowledged[counter], g.lastAcknowledged = true, counter
		g.report.Writes, g.report.MaxLatency = g.report.Writes+1, max(g.report.MaxLatency, time.Since(started))
	})
	return nil
}

// watchPosition identifies the last event that a watch has delivered.
type watchPosition struct {
	resourceVersion string
	counter         int
}

// watch resumes at position. The end of an open watch is no failure: every client must expect it.
func (g *Generator) watch(ctx context.Context, position *watchPosition) error {
	stream, err := g.newRequest("GET").VersionedParams(&metav1.ListOptions{
		Watch: true, FieldSelector: "metadata.name=" + g.name, ResourceVersion: position.resourceVersion,
		TimeoutSeconds: new(int64(watchSeconds)),
	}, scheme.ParameterCodec).Watch(ctx)
	if err != nil {
		return err
	}
	defer stream.Stop()
	g.update(func() { g.report.Watches++ })
	for event := range stream.ResultChan() {
		configMap, ok := event.Object.(*corev1.ConfigMap)
		if event.Type == watch.Error || !ok {
			// A restarted apiserver has no history from before its start. The protocol is then to list again.
			if err := apierrors.FromObject(event.Object); apierrors.IsResourceExpired(err) {
				*position = watchPosition{}
			} else if !apierrors.HasStatusCause(err, "ClientWatchDecoding") { // That cause is a closed connection.
				return err
			}
			return nil
		}
		previous := *position
		*position = watchPosition{configMap.ResourceVersion, parseCounter(configMap)}
		g.update(func() {
			g.report.Events++
			for skipped := previous.counter + 1; previous.resourceVersion != "" && skipped < position.counter; skipped++ {
				if g.acknowledged[skipped] {
					err = fmt.Errorf("the watch skipped the acknowledged write %d", skipped)
				}
			}
		})
		if err != nil {
			return err
		}
	}
	return ctx.Err()
}
