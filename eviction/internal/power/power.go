// Package power holds what the fencers share: the conversion of power state readings to a proof, and their errors.
package power

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"strings"
	"sync"
	"time"

	"github.com/quorate-go/quorate/eviction"
	"github.com/quorate-go/quorate/internal/syncutil"
	"github.com/quorate-go/quorate/upgrade"
)

const (
	defaultConfirmDelay = 3 * time.Second
	// maxReadingGap is the longest time between two readings for which a machine counts as continuously off.
	// A Failover reads an unhealthy node every five seconds.
	maxReadingGap = 15 * time.Second
)

// ReadFunc reads a machine's power state once. evidence describes the reading.
type ReadFunc func(ctx context.Context) (isOff bool, evidence string, err error)

// Prover distinguishes a machine that is off from one in a power cycle, by a second reading. Its zero value is ready.
type Prover struct {
	mu sync.Mutex
	// provenTimes holds when each machine was last proven off. Until maxReadingGap later, one reading suffices.
	provenTimes map[eviction.Machine]time.Time
}

// Prove returns a valid proof if read reports m as off twice, confirmDelay apart. A failed reading proves nothing.
func (p *Prover) Prove(ctx context.Context, m eviction.Machine, confirmDelay time.Duration, read ReadFunc) (eviction.Proof, error) {
	if confirmDelay < 0 {
		return eviction.Proof{}, upgrade.BadInput("Fencer.ConfirmDelay must not be negative, got %v", confirmDelay)
	}
	confirmDelay = cmp.Or(confirmDelay, defaultConfirmDelay)
	// This is checked before the first reading, so that a self-test finds it while the machine is on.
	if deadline, hasDeadline := ctx.Deadline(); hasDeadline && time.Until(deadline) <= confirmDelay && !p.wasRecentlyProven(m) {
		return eviction.Proof{}, Errorf(upgrade.Transient, "the call's timeout leaves no time for two readings %v apart", confirmDelay).
			WithHint("raise Fencing.Timeout, or lower Fencer.ConfirmDelay")
	}
	isOff, evidence, err := read(ctx)
	if err == nil && isOff && !p.wasRecentlyProven(m) {
		if err = syncutil.Sleep(ctx, confirmDelay); err != nil {
			err = fmt.Errorf("%s, but the context ended before the second reading: %w", evidence, err)
		} else {
			isOff, evidence, err = read(ctx)
		}
	}
	p.recordResult(m, err == nil && isOff)
	if err != nil {
		return eviction.Proof{}, err
	}
	return eviction.Proof{Machine: m, Off: isOff, StaysOff: isOff, Evidence: evidence}, nil
}

func (p *Prover) wasRecentlyProven(m eviction.Machine) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	provenTime, found := p.provenTimes[m]
	return found && time.Since(provenTime) <= maxReadingGap
}

func (p *Prover) recordResult(m eviction.Machine, isProven bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	maps.DeleteFunc(p.provenTimes, func(other eviction.Machine, provenTime time.Time) bool {
		return other == m || time.Since(provenTime) > maxReadingGap
	})
	if p.provenTimes == nil {
		p.provenTimes = map[eviction.Machine]time.Time{}
	}
	if isProven {
		p.provenTimes[m] = time.Now()
	}
}

// Errorf returns an error with [eviction.ReasonFencerFailed].
func Errorf(class upgrade.Class, format string, args ...any) *upgrade.Error {
	return upgrade.Errorf(class, eviction.ReasonFencerFailed, format, args...)
}

// MaskSecrets returns a device's text with each of secrets masked.
func MaskSecrets(text string, secrets ...string) string {
	for _, secret := range secrets {
		if secret != "" {
			text = strings.ReplaceAll(text, secret, "***")
		}
	}
	return text
}
