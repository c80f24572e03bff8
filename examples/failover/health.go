package main

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/quorate-go/quorate/eviction"
	"github.com/quorate-go/quorate/internal/syncutil"
	"github.com/quorate-go/quorate/upgrade"
)

// selfTestInterval is long, because a BMC locks an account after a few failed logins in a short time.
const selfTestInterval = time.Hour

// healthChecker runs the self-test of the fencers, and provides the result of /healthz.
type healthChecker struct {
	client   kubernetes.Interface
	fencing  eviction.Fencing
	devices  map[string]device
	findings atomic.Pointer[upgrade.Findings]
}

// runSelfTest tests the fencers. A node that --fencers does not list is only a warning.
func (h *healthChecker) runSelfTest(ctx context.Context) (upgrade.Findings, error) {
	findings, err := h.fencing.SelfTest(ctx, h.client)
	if err != nil {
		return nil, fmt.Errorf("self-test: %w", err)
	}
	for index, finding := range findings {
		if _, isListed := h.devices[strings.TrimPrefix(finding.Subject, "node ")]; !isListed && h.devices != nil {
			findings[index].Severity = upgrade.Warning
		}
	}
	findings = findings.Sorted()
	h.findings.Store(&findings)
	return findings, nil
}

// repeatSelfTest finds a password that has expired, or a BMC that has failed, since the start.
func (h *healthChecker) repeatSelfTest(ctx context.Context) {
	for syncutil.Sleep(ctx, selfTestInterval) == nil {
		if findings, err := h.runSelfTest(ctx); err != nil && ctx.Err() == nil {
			fmt.Println(&upgrade.Error{Cause: err})
		} else if len(findings) > 0 {
			fmt.Println(findings)
		}
	}
}

// checkHealth returns an error if the Nodes cannot be read, or if the last self-test failed.
func (h *healthChecker) checkHealth(ctx context.Context) error {
	_, err := h.client.CoreV1().Nodes().List(ctx, metav1.ListOptions{Limit: 1})
	if findings := h.findings.Load(); findings != nil {
		err = errors.Join(err, findings.Err())
	}
	return err
}
