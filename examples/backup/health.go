package main

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/spf13/pflag"

	"github.com/quorate-go/quorate/examples/internal/monitoring"
	"github.com/quorate-go/quorate/upgrade/backup"
)

var (
	metricsAddress = monitoring.AddFlag()
	maxLag         = pflag.Duration("max-lag", time.Minute, "run: the lag above which /healthz fails")
)

// healthChecker provides the result of /healthz from the writer's latest status.
type healthChecker struct {
	mu         sync.Mutex
	status     backup.Status
	statusTime time.Time
}

func (h *healthChecker) recordStatus(status backup.Status) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.status, h.statusTime = status, time.Now()
}

// checkHealth adds the status's age to its lag, so that a writer that hangs becomes unhealthy.
func (h *healthChecker) checkHealth(context.Context) error {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.status.Revision == 0 {
		return errors.Join(errors.New("no revision is durable yet"), h.status.Err)
	}
	if lag := h.status.Lag + time.Since(h.statusTime); lag > *maxLag {
		return errors.Join(fmt.Errorf("the lag is %v, and --max-lag is %v", lag.Round(time.Second), *maxLag), h.status.Err)
	}
	return nil
}
